"""What NCCL, PyTorch, Paddle, launchers and the kernel print."""

from ringwatch.diagnose.signatures import exits, node, ranks, rdma, software, tcp
from ringwatch.diagnose.signatures import markers as marks

SIGNATURES = tuple(
    signature
    for module in (software, node, tcp, rdma, ranks, exits, marks)
    for signature in module.SIGNATURES
)
BY_KEYWORD = {keyword: signature for signature in SIGNATURES for keyword in signature.keywords}
