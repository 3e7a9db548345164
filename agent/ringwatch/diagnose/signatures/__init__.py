"""What NCCL, PyTorch, Paddle, launchers and the kernel print."""

from ringwatch.diagnose.signatures import exits, markers, node, ranks, rdma, software, tcp

SIGNATURES = tuple(
    signature
    for module in (software, node, tcp, rdma, ranks, exits, markers)
    for signature in module.SIGNATURES
)
BY_KEYWORD = {keyword: signature for signature in SIGNATURES for keyword in signature.keywords}
