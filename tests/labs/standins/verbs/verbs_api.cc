// The libibverbs calls that NCCL makes.
#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string_view>
#include <thread>

#include "queue_pair.h"
#include "script.h"

// The header hides these two functions behind macros.
#undef ibv_query_port
#undef ibv_reg_mr

namespace {

// As on an mlx5 port: RoCE v1 and v2 for the link-local address, then both for the IPv4 address.
constexpr int kLinkLocalGidCount = 2;
constexpr int kGidCount = 4;
constexpr int kIpv4OffsetInGid = 12;
constexpr ibv_gid kLinkLocalPrefix = {.raw = {0xfe, 0x80}};
constexpr ibv_gid kMappedIpv4Prefix = {.raw = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}};

// Four lanes of 100 Gb/s, in the verbs' encoding.
constexpr uint8_t kWidth4x = 2;
constexpr uint8_t kSpeedNdr = 128;

constexpr Seconds kTimeoutUnit{4.096e-6};

constexpr std::chrono::microseconds kNap{100};

in_addr address_in(const ibv_gid& gid) {
  in_addr address;
  std::memcpy(&address, gid.raw + kIpv4OffsetInGid, sizeof address);
  return address;
}

int post_send(ibv_qp* queue_pair, ibv_send_wr* request, ibv_send_wr** refused) {
  for (; request; request = request->next) {
    if (request->opcode != IBV_WR_RDMA_WRITE && request->opcode != IBV_WR_RDMA_WRITE_WITH_IMM) {
      *refused = request;
      return EOPNOTSUPP;
    }
    static_cast<QueuePair*>(queue_pair)->post_write(*request);
  }
  return 0;
}

int post_recv(ibv_qp* queue_pair, ibv_recv_wr* request, ibv_recv_wr** /*refused*/) {
  for (; request; request = request->next) static_cast<QueuePair*>(queue_pair)->post_receive(*request);
  return 0;
}

int poll_cq(ibv_cq* queue, int capacity, ibv_wc* completions) {
  static const bool naps = std::string_view(std::getenv("STANDIN_NAP") ?: "") == "1";
  for (int count = 0; count < capacity; ++count) {
    std::optional<ibv_wc> completion = static_cast<CompletionQueue*>(queue)->completions.take_if_any();
    if (!completion) {
      if (naps && count == 0) std::this_thread::sleep_for(kNap);
      return count;
    }
    completions[count] = *completion;
  }
  return capacity;
}

}  // namespace

extern "C" {

// Devices

int ibv_fork_init() { return 0; }

ibv_device** ibv_get_device_list(int* count) {
  std::vector<Device> devices = scripted_devices();
  auto list = new ibv_device*[devices.size() + 1]{};
  // The devices are never freed, since open contexts outlive the list.
  for (size_t index = 0; index < devices.size(); ++index) list[index] = new Device(devices[index]);
  if (count) *count = devices.size();
  return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

const char* ibv_get_device_name(ibv_device* device) { return device->name; }

ibv_context* ibv_open_device(ibv_device* device) {
  auto context = new ibv_context{};
  context->device = device;
  context->ops.post_send = post_send;
  context->ops.post_recv = post_recv;
  context->ops.poll_cq = poll_cq;
  return context;
}

int ibv_close_device(ibv_context* context) {
  delete context;
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* attributes) {
  *attributes = {};
  attributes->phys_port_cnt = 1;
  attributes->max_qp = UINT16_MAX;
  attributes->sys_image_guid = device_of(context).address.s_addr;
  return 0;
}

int ibv_query_port(ibv_context* context, uint8_t /*port*/, _compat_ibv_port_attr* opaque_attributes) {
  auto attributes = reinterpret_cast<ibv_port_attr*>(opaque_attributes);
  attributes->state = device_of(context).is_up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  attributes->link_layer = IBV_LINK_LAYER_ETHERNET;
  attributes->active_mtu = attributes->max_mtu = IBV_MTU_4096;
  attributes->active_width = kWidth4x;
  attributes->active_speed = kSpeedNdr;
  attributes->gid_tbl_len = kGidCount;
  return 0;
}

int ibv_query_gid(ibv_context* context, uint8_t /*port*/, int index, ibv_gid* gid) {
  *gid = {};
  if (index >= kGidCount) return 0;  // An empty slot.
  *gid = index < kLinkLocalGidCount ? kLinkLocalPrefix : kMappedIpv4Prefix;
  std::memcpy(gid->raw + kIpv4OffsetInGid, &device_of(context).address, sizeof(in_addr));
  return 0;
}

// Asynchronous events, of which there are none

int ibv_get_async_event(ibv_context*, ibv_async_event*) {
  for (;;) pause();
}

void ibv_ack_async_event(ibv_async_event*) {}

const char* ibv_event_type_str(ibv_event_type) { return "unknown"; }

// Memory. A write goes straight to its address, so keys are not checked.

ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{.context = context, .handle = 0}; }

int ibv_dealloc_pd(ibv_pd* domain) {
  delete domain;
  return 0;
}

ibv_mr* ibv_reg_mr(ibv_pd* domain, void* address, size_t bytes, int /*access*/) {
  return new ibv_mr{domain->context, domain, address, bytes, /*handle=*/0, /*lkey=*/1, /*rkey=*/1};
}

int ibv_dereg_mr(ibv_mr* region) {
  delete region;
  return 0;
}

// Queues

ibv_cq* ibv_create_cq(ibv_context* context, int /*size*/, void* owner, ibv_comp_channel*, int /*vector*/) {
  auto queue = new CompletionQueue{};
  queue->context = context;
  queue->cq_context = owner;
  return queue;
}

// The queue is kept, because a queue pair that NCCL has abandoned may still report to it.
int ibv_destroy_cq(ibv_cq*) { return 0; }

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* attributes) {
  auto queue_pair = std::make_unique<QueuePair>(domain, *attributes);
  return queue_pair->start_receiving() ? queue_pair.release() : nullptr;
}

int ibv_modify_qp(ibv_qp* handle, ibv_qp_attr* attributes, int /*mask*/) {
  auto queue_pair = static_cast<QueuePair*>(handle);
  if (attributes->qp_state == IBV_QPS_RTR) {
    const ibv_global_route& route = attributes->ah_attr.grh;
    if (route.sgid_index >= kGidCount) return ENODATA;
    queue_pair->set_peer(address_in(route.dgid), attributes->dest_qp_num);
  } else if (attributes->qp_state == IBV_QPS_RTS) {
    queue_pair->start_sending(kTimeoutUnit * std::exp2(attributes->timeout) * attributes->retry_cnt);
  }
  queue_pair->state = attributes->qp_state;
  return 0;
}

int ibv_query_qp(ibv_qp* queue_pair, ibv_qp_attr* attributes, int /*mask*/, ibv_qp_init_attr*) {
  *attributes = {};
  attributes->qp_state = queue_pair->state;
  return 0;
}

int ibv_destroy_qp(ibv_qp* queue_pair) {
  delete static_cast<QueuePair*>(queue_pair);
  return 0;
}

}  // extern "C"
