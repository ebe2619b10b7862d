// Runs a grid on one host thread. Each CUDA thread is a fiber that runs from barrier to barrier.
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>

#include "cpu/runtime/float_environment.h"
#include "cuda_runtime_api.h"

thread_local dim3 threadIdx, blockIdx, gridDim;

void expect(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "CUDA emulator: %s\n", fault);
  std::abort();
}

namespace {

using jaxreduce::FloatEnvironment;

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 65 << 10;  // not a power of two, to spread over the cache

struct Fiber {
  jmp_buf resume;
  std::unique_ptr<char[]> stack;
  bool finished = false;
  int barriers = 0;
  uint32_t posted[2];  // by the parity of the barrier, so that one barrier serves an exchange
};

struct Scheduler {
  jmp_buf resume;
  Fiber fibers[kMaxThreads];
  const std::function<void()>* kernel;
  bool any[2];
};
thread_local std::unique_ptr<Scheduler> scheduler;

__attribute__((noinline)) void yield() {
  if (!_setjmp(scheduler->fibers[threadIdx.x].resume)) _longjmp(scheduler->resume, 1);
}

void fiber_main() {
  for (;;) {
    (*scheduler->kernel)();
    scheduler->fibers[threadIdx.x].finished = true;
    yield();
  }
}

// A context starts a fiber. After that _longjmp switches, because it makes no system call.
__attribute__((noinline)) void step(Fiber& fiber) {
  if (_setjmp(scheduler->resume)) return;
  if (fiber.stack) _longjmp(fiber.resume, 1);
  fiber.stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

void run_block(int threads) {
  Fiber* const fibers = scheduler->fibers;
  for (int t = 0; t < threads; ++t) {
    fibers[t].finished = false;
    fibers[t].barriers = 0;
  }
  for (int barrier = 0; !fibers[0].finished; ++barrier) {
    scheduler->any[barrier % 2] = false;
    for (int turn = 0; turn < threads; ++turn) {
      // Odd blocks run backwards, so that a missing barrier shows whichever way data flows.
      threadIdx.x = (blockIdx.x + blockIdx.y) % 2 ? threads - 1 - turn : turn;
      step(fibers[threadIdx.x]);
    }
    for (int t = 0; t < threads; ++t) {
      expect(fibers[t].finished == fibers[0].finished, "a barrier was not reached by all threads");
    }
  }
}

// Returns the parity under which the word was posted.
int post(uint32_t word) {
  Fiber& fiber = scheduler->fibers[threadIdx.x];
  const int parity = fiber.barriers++ % 2;
  fiber.posted[parity] = word;
  scheduler->any[parity] |= word != 0;
  yield();
  return parity;
}

template <class Operation>
auto rounded_up(Operation operation) {
  const FloatEnvironment upward(FloatEnvironment::kUpward);
  const volatile auto result = operation();
  return result;
}

}  // namespace

float __fadd_ru(float a, float b) {
  const volatile float held = a;
  return rounded_up([&] { return held + b; });
}

double __dadd_ru(double a, double b) {
  const volatile double held = a;
  return rounded_up([&] { return held + b; });
}

float __fmaf_ru(float a, float b, float c) {
  const volatile float held = a;
  return rounded_up([&] { return std::fma(held, b, c); });
}

double __fma_ru(double a, double b, double c) {
  const volatile double held = a;
  return rounded_up([&] { return std::fma(held, b, c); });
}

void __syncthreads() { post(0); }

bool __syncthreads_or(bool predicate) {
  const int parity = post(predicate);
  return scheduler->any[parity];
}

uint32_t __shfl_xor_sync(uint32_t, uint32_t word, int lanes) {
  expect(lanes < 32, "a shuffle leaves its warp");
  const int parity = post(word);
  return scheduler->fibers[threadIdx.x ^ lanes].posted[parity];
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  if (config.gridDim.x < 1 || config.gridDim.y < 1 || config.gridDim.y > 65535 ||
      config.blockDim < 1 || config.blockDim > kMaxThreads) {
    return cudaErrorInvalidConfiguration;
  }
  const FloatEnvironment environment(FloatEnvironment::kNearest);
  if (!scheduler) scheduler = std::make_unique<Scheduler>();
  scheduler->kernel = &thread;
  gridDim = config.gridDim;
  // The device keeps no order among blocks, so this one is not the obvious one.
  for (blockIdx.y = gridDim.y; blockIdx.y-- > 0;) {
    for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) run_block(config.blockDim);
  }
  return cudaSuccess;
}
