// The Python face of the ledgers. The head's operators register themselves with torch.library.
#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "draws.h"
#include "head/cpu_matmul.h"
#include "head/cuda_library.h"
#include "memory/cpu_hook.h"
#include "memory/cuda_hook.h"
#include "memory/heap.h"

namespace py = pybind11;
using namespace trainer_rank;

namespace {

void translate(std::exception_ptr pointer) {
  try {
    std::rethrow_exception(pointer);
  } catch (const c10::ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what_without_backtrace());
  } catch (const c10::Error& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
  }
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  install_cpu_hook();
  py::register_local_exception_translator(translate);

  py::class_<Reading>(module, "Reading")
      .def_readonly("current_bytes", &Reading::current_bytes)
      .def_readonly("peak_bytes", &Reading::peak_bytes)
      .def_readonly("child_peak_bytes", &Reading::child_peak_bytes)
      .def_readonly("own_bytes", &Reading::own_bytes)
      .def_readonly("own_peak_bytes", &Reading::own_peak_bytes)
      .def_readonly("other_threads_bytes", &Reading::other_threads_bytes)
      .def_readonly("other_threads_child_peak_bytes", &Reading::other_threads_child_peak_bytes)
      .def_readonly("failures", &Reading::failures)
      .def_readonly("failed_peak_bytes", &Reading::failed_peak_bytes);

  py::class_<Ledger>(module, "Ledger")
      .def("level_bytes", &Ledger::level_bytes)
      .def("headroom_bytes", &Ledger::headroom_bytes);

  py::class_<Meter>(module, "Meter")
      .def(py::init<Ledger&, std::optional<int64_t>, bool, bool>(), py::arg("ledger"),
           py::arg("limit_bytes") = py::none(), py::arg("record") = false,
           py::arg("limit_this_thread") = false)
      .def("read", &Meter::read)
      .def("reset_child", &Meter::reset_child)
      .def("close", &Meter::close)
      .def("events", &Meter::events)
      .def("unrelated_events", &Meter::unrelated_events)
      .def("event_count", &Meter::event_count);

  py::class_<HugePages>(module, "HugePages").def(py::init<>());

  module.def("resident_bytes", &resident_bytes);
  module.def("unused_heap_bytes", [] { return unused_heap_bytes(cpu_ledger()); });
  module.def("trim_heap", [] { trim_heap(cpu_ledger()); });
  py::class_<HeapCeiling>(module, "HeapCeiling")
      .def(py::init<int64_t, std::optional<int64_t>, int64_t>(), py::arg("process_bytes"),
           py::arg("heap_bytes"), py::arg("interval_bytes"))
      .def("close", &HeapCeiling::close);

  module.def("watch_draws", &draws::watch);
  module.def("stop_watching_draws", &draws::stop_watching);
  module.def("watched_draws", [] { return draws::count.load(); });

  module.def("matmul_beats_blas", &matmul_beats_blas);

  constexpr auto borrowed = py::return_value_policy::reference;
  module.def("cpu_ledger", &cpu_ledger, borrowed);
#ifdef TRAINER_RANK_CUDA
  module.def("open_cuda_kernels", &open_cuda_kernels);
  module.def(
      "cuda_requested_ledger", [](int device) { return &cuda_ledgers(device).requested; },
      borrowed);
  module.def(
      "cuda_reserved_ledger", [](int device) { return &cuda_ledgers(device).reserved; }, borrowed);
#endif
}
