# Builds the stand-in vendor libraries against the real headers. Run prepare_third_party.sh first.
VENDORS := $(abspath ../../third_party)
OUT := $(abspath ../../target/stand_ins)
BUILD = mkdir -p $(@D) && $(CXX) -std=c++20 -O1 -Wall -Wno-unused-value -fPIC -shared -pthread -fno-gnu-unique \
	-Wl,-Bsymbolic,-soname,$(@F),-rpath,$(OUT) -o $@ $<
NCCL = -Iinclude -isystem $(VENDORS)/nccl/nvidia/nccl/include
UCX := $(VENDORS)/ucx/libucx

LIBRARIES := libcuda.so.1 libnccl.so.2 nccl-21205/libnccl.so.2 nccl-2604/libnccl.so.2 cuda-aware/libucp_with_cuda.so
ifneq ($(wildcard $(VENDORS)/hip),)
LIBRARIES += libamdhip64.so librccl.so.1
endif
all: $(addprefix $(OUT)/,$(LIBRARIES))

$(OUT)/libcuda.so.1: gpu.cc gpu.h memory.h kernels_on_host.cc ../../src/device/fold.cu
	$(BUILD) -isystem $(VENDORS)/cuda/nvidia/cuda_runtime/include
$(OUT)/libamdhip64.so: gpu.cc gpu.h memory.h
	$(BUILD) -DHIP -isystem $(VENDORS)/hip/usr/include
$(OUT)/libnccl.so.2: nccl.cc sockets.h tuner.h $(OUT)/libcuda.so.1
	$(BUILD) $(NCCL) -DRELEASE=23207 $(OUT)/libcuda.so.1
$(OUT)/nccl-%/libnccl.so.2: nccl.cc sockets.h tuner.h $(OUT)/libcuda.so.1
	$(BUILD) $(NCCL) -DRELEASE=$* $(OUT)/libcuda.so.1
$(OUT)/librccl.so.1: nccl.cc sockets.h tuner.h $(OUT)/libamdhip64.so
	$(BUILD) $(NCCL) -DRCCL -DRELEASE=22005 $(OUT)/libamdhip64.so
$(OUT)/cuda-aware/libucp_with_cuda.so: cuda_aware_ucp.cc $(OUT)/libcuda.so.1
	$(BUILD) -isystem $(UCX)/include $(OUT)/libcuda.so.1 -Wl,--no-as-needed,-rpath,$(UCX)/lib $(UCX)/lib/libucp.so.0

# For Wine.
DLL = mkdir -p $(@D) && x86_64-w64-mingw32-g++-posix -std=c++20 -O1 -Wall -Wno-unused-value -shared -static -o $@ $<
windows: $(addprefix $(OUT)/windows/,nvcuda.dll nccl.dll bcryptprimitives.dll)

$(OUT)/windows/nvcuda.dll: gpu.cc gpu.h memory.h kernels_on_host.cc ../../src/device/fold.cu
	$(DLL) -isystem $(VENDORS)/cuda/nvidia/cuda_runtime/include
$(OUT)/windows/nccl.dll: nccl.cc sockets.h tuner.h $(OUT)/windows/nvcuda.dll
	$(DLL) $(NCCL) -DRELEASE=23207 $(OUT)/windows/nvcuda.dll -lws2_32
$(OUT)/windows/bcryptprimitives.dll: process_prng.cc
	$(DLL) -ladvapi32
