#include "cpu/runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <thread>

#include "cpu/runtime/float_environment.h"

namespace jaxreduce::cpu {
namespace {

// The caller may itself be one of the pool's threads, so it must not wait for a helper to start.
// It claims tasks too, and waits only for tasks that are running. A late helper finds none left.
struct SharedWork {
  const std::function<void(int64_t)>* task;
  int64_t count;
  std::atomic<int64_t> claimed = 0;
  std::atomic<int64_t> done = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure = nullptr;

  void drain() {
    const FloatEnvironment environment(FloatEnvironment::kNearest);
    for (int64_t i; (i = claimed.fetch_add(1, std::memory_order_relaxed)) < count;) {
      try {
        (*task)(i);
      } catch (...) {
        if (!failed.exchange(true)) failure = std::current_exception();
      }
      done.fetch_add(1, std::memory_order_release);
    }
  }
};

}  // namespace

void Threads::run(int64_t count, const std::function<void(int64_t)>& task) {
  const auto work = std::make_shared<SharedWork>(&task, count);
  try {
    for (int64_t helpers = count > 1 ? std::min(size(), count) - 1 : 0; helpers > 0; --helpers) {
      schedule([work] { work->drain(); });
    }
  } catch (const std::bad_alloc&) {
    // Helpers may be running already, and the work gets done without more of them.
  }
  work->drain();
  while (work->done.load(std::memory_order_acquire) < count) std::this_thread::yield();
  if (work->failure) std::rethrow_exception(work->failure);
}

}  // namespace jaxreduce::cpu
