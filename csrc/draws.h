// Counts the draws that chosen threads make from PyTorch's default generator for the CPU.
//
// All threads share that generator, so its state does not show who drew. An operator that takes a
// generator, and leaves the default one changed, counts as a draw of the thread that called it.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <tuple>
#include <unordered_map>

namespace trainer_rank::draws {

// Of all the threads that are watched, together.
inline std::atomic<int64_t> count{0};

// Read without the generator's lock, which a kernel may hold while it calls another operator. A
// torn reading can only count a draw too many.
inline auto position() {
  auto* const generator = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
  const at::mt19937_data_pod engine = generator->engine().data();
  return std::tuple(engine.state_[0], engine.left_, generator->next_float_normal_sample(),
                    generator->next_double_normal_sample());
}

struct Before : at::ObserverContext {
  const decltype(position()) at = position();
};

// Asking for a schema copies it, so the answer is kept by the address of the operator's name.
inline bool takes_a_generator(const at::RecordFunction& call) {
  thread_local std::unordered_map<const char*, bool> known;
  if (const auto found = known.find(call.name()); found != known.end()) return found->second;
  const auto schema = call.operator_schema();
  if (!schema) return false;
  const auto is_generator = [](const auto& argument) { return argument.name() == "generator"; };
  const auto& arguments = schema->arguments();
  return known[call.name()] = std::any_of(arguments.begin(), arguments.end(), is_generator);
}

// Watches this thread, and autograd's threads in a backward that it starts, until it passes the
// result to `stop_watching`.
inline at::CallbackHandle watch() {
  const auto begin = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    return takes_a_generator(call) ? std::make_unique<Before>() : nullptr;
  };
  const auto end = [](const at::RecordFunction&, at::ObserverContext* before) {
    if (before != nullptr && static_cast<Before*>(before)->at != position()) ++count;
  };
  return at::addThreadLocalCallback(
      at::RecordFunctionCallback(begin, end).scopes({at::RecordScope::FUNCTION}));
}

inline void stop_watching(at::CallbackHandle handle) { at::removeCallback(handle); }

}  // namespace trainer_rank::draws
