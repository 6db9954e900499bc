#include "head/cuda_library.h"

#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <dlfcn.h>

#include <atomic>

#include "head/cuda_kernels.h"

namespace trainer_rank {
namespace {

std::atomic<decltype(&trainer_rank_accumulate)> accumulate{nullptr};
std::atomic<decltype(&trainer_rank_differentiate)> differentiate{nullptr};

template <typename Entry>
void find(void* library, const char* name, std::atomic<Entry>& entry) {
  void* const symbol = dlsym(library, name);
  TORCH_CHECK(symbol != nullptr, dlerror());
  entry = reinterpret_cast<Entry>(symbol);
}

template <typename Entry, typename Pass>
void call(Entry entry, const Pass& pass, c10::Device device) {
  TORCH_CHECK(entry != nullptr, "the head's CUDA kernels have not been loaded");
  const c10::DeviceGuard guard(device);
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device.index()).stream();
  const char* const error = entry(pass, device.index(), stream);
  TORCH_CHECK(error == nullptr, "a CUDA kernel of the head was not launched: ", error);
}

}  // namespace

void open_cuda_kernels(const std::string& path) {
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  TORCH_CHECK(library != nullptr, dlerror());
  find(library, "trainer_rank_accumulate", accumulate);
  find(library, "trainer_rank_differentiate", differentiate);
}

void run_on_cuda(const Accumulation& pass, c10::Device device) {
  call(accumulate.load(), pass, device);
}

void run_on_cuda(const Differentiation& pass, c10::Device device) {
  call(differentiate.load(), pass, device);
}

}  // namespace trainer_rank
