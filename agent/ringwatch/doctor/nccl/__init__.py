"""Predicts and checks NCCL's choice of network, by the rules of its source from 2.17 to 2.30."""
