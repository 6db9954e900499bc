// Counts kernel launches and cuBLAS calls, and drops them.
#include "runtime.h"

using namespace simulated;

extern "C" {

// The mark by which trainer_rank/utils/device.py knows that no tensor has values.
void trainer_rank_simulated_card() {}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->binaryVersion = attributes->ptxVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

}  // extern "C"

// PyTorch's kernels.
GIVES_HANDLE(__cudaGetKernel)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(cudaFuncSetAttribute)
SIMULATED(cudaOccupancyMaxActiveBlocksPerMultiprocessor, (int* blocks), give(blocks, 2))
SIMULATED(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int* blocks), give(blocks, 2))
SUCCEEDS(cuTensorMapEncodeTiled)
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cudaMemset)
LAUNCHES(cudaMemsetAsync)
LAUNCHES(cudaMemcpy2DAsync)

// Kernels that are compiled at run time, by NVRTC or Triton.
SIMULATED(cuGetExportTable, (), CUDA_ERROR_NOT_SUPPORTED)
SIMULATED(cuGetErrorString, (int, const char** text), give(text, "an error of the simulated card"))
SIMULATED(cuDriverGetVersion, (int* version), give(version, CUDA_VERSION))
SIMULATED(cuDeviceGet, (int* device, int index), give(device, index))
SIMULATED(cuCtxGetDevice, (int* device), give(device, current_device()))
SIMULATED(cuCtxGetLimit, (size_t* limit), give<size_t>(limit, 0))
SIMULATED(cuFuncGetAttribute, (int* value, int which),
          give(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
                      : which == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                       : 0))
SIMULATED(cuPointerGetAttribute, (void** on_device, int, void* pointer), give(on_device, pointer))
SUCCEEDS(cuPointerGetAttributes)
GIVES_HANDLE(cuDevicePrimaryCtxRetain)
GIVES_HANDLE(cuModuleLoad)
GIVES_HANDLE(cuModuleLoadData)
GIVES_HANDLE(cuModuleGetFunction)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
LAUNCHES(cuLaunchKernel)
LAUNCHES(cuLaunchKernelEx)

// The head's kernels, as csrc/head/cuda_kernels.h declares them. Null means success.
#define HEAD_KERNEL(name)         \
  extern "C" const char* name() { \
    launch();                     \
    return nullptr;               \
  }
HEAD_KERNEL(trainer_rank_accumulate)
HEAD_KERNEL(trainer_rank_differentiate)

// cuBLAS.
GIVES_HANDLE(cublasCreate_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SIMULATED(cublasGetMathMode, (void*, int* mode), give(mode, 0))
SIMULATED(cublasGetPointerMode_v2, (void*, int* mode), give(mode, 0))
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasDgemv_v2)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasStrsm_v2)
LAUNCHES(cublasStrsmBatched)

// cuBLASLt. Its heuristic always finds one algorithm.
GIVES_HANDLE(cublasLtCreate)
GIVES_HANDLE(cublasLtMatmulDescCreate)
GIVES_HANDLE(cublasLtMatrixLayoutCreate)
GIVES_HANDLE(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SIMULATED(cublasLtMatmulAlgoGetHeuristic,
          (void*, void*, void*, void*, void*, void*, void*, int, void*, int* found), give(found, 1))
LAUNCHES(cublasLtMatmul)
