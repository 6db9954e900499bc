#include "memory/cuda_hook.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/env.h>
#include <torch/csrc/autograd/graph_task.h>

#include <vector>

namespace trainer_rank {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

// On CUDA, autograd runs each backward on a worker thread of its own.
bool in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

// Runs under the allocator's lock: no GIL, no CUDA call, no request for statistics. The entry's
// type is deduced because its namespace differs between torch releases.
template <typename Entry>
void observe(CudaLedgers& ledgers, const Entry& entry) {
  const auto address = static_cast<uintptr_t>(entry.addr_);
  const auto bytes = static_cast<int64_t>(entry.size_);
  switch (entry.action_) {
    case Entry::ALLOC:
      ledgers.requested.allocate(address, bytes, in_backward());
      break;
    // Not FREE_REQUESTED: a block that another stream still uses stays occupied until this event.
    case Entry::FREE_COMPLETED:
      ledgers.requested.release(address, bytes);
      break;
    case Entry::OOM:
      ledgers.requested.fail(bytes, in_backward());
      break;
    case Entry::SEGMENT_ALLOC:
    case Entry::SEGMENT_MAP:
      ledgers.reserved.shift(bytes);
      break;
    case Entry::SEGMENT_FREE:
    case Entry::SEGMENT_UNMAP:
      ledgers.reserved.shift(-bytes);
      break;
    default:
      break;
  }
}

// Leaked, because a trace tracker cannot be detached.
std::vector<CudaLedgers>& attach() {
  auto* const devices = new std::vector<CudaLedgers>(c10::cuda::device_count());
  caching::attachAllocatorTraceTracker(
      [devices](const auto& entry) { observe((*devices)[entry.device_], entry); });
  return *devices;
}

}  // namespace

CudaLedgers& cuda_ledgers(int device) {
  TORCH_CHECK(caching::name() == "native", "the CUDA allocator backend is '", caching::name(),
              "', and only 'native' reports its allocations. Remove 'backend:' from "
              "PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF, or the pluggable allocator");
  // torch 2.11's isEnabled() does not look at the variable.
  static const bool uncached = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
  TORCH_CHECK(caching::isEnabled() && !uncached,
              "CUDA memory caching is off, so allocations are not reported. Unset "
              "PYTORCH_NO_CUDA_MEMORY_CACHING");
  TORCH_CHECK(caching::get()->initialized(), "CUDA is not initialised");
  static std::vector<CudaLedgers>& devices = attach();
  TORCH_CHECK_VALUE(device >= 0 && static_cast<size_t>(device) < devices.size(),
                    "there is no cuda:", device, "; ", devices.size(), " devices are visible");
  return devices[device];
}

}  // namespace trainer_rank
