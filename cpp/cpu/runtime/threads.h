// Runs tasks on the calling thread and on any helpers that a pool can spare.
#pragma once

#include <cstdint>
#include <functional>

namespace jaxreduce::cpu {

class Threads {
 public:
  virtual ~Threads() = default;

  // Calls task(0) to task(count - 1), with subnormals on and rounding to nearest, and returns when
  // all are done. The first exception that a task throws is thrown again.
  void run(int64_t count, const std::function<void(int64_t)>& task);

  virtual int64_t size() const = 0;

 private:
  virtual void schedule(std::function<void()> helper) = 0;
};

// For work inside a task.
class OneThread final : public Threads {
  int64_t size() const override { return 1; }
  void schedule(std::function<void()>) override {}
};

}  // namespace jaxreduce::cpu
