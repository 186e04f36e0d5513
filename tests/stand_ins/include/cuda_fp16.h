// nccl.h includes this, but uses nothing of it.
