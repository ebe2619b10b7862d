// Runs every reduction on random shapes, with buffers of exactly their size and real threads. It
// needs no Python, so it serves the sanitizers and other architectures. Terms are small integers,
// among large ones that cancel, so plain loops give the true results.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "cpu/dense/driver.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/segments/driver.h"
#include "ffi/call.h"

namespace jaxreduce::cpu {
namespace {

using Shape = std::vector<int64_t>;

std::mt19937 generator;
int64_t below(int64_t limit) { return generator() % limit; }

class Helpers final : public Threads {
  int64_t size() const override { return 3; }
  void schedule(std::function<void()> helper) override { threads_.emplace_back(std::move(helper)); }
  std::vector<std::jthread> threads_;
};

int64_t count_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

struct Array {
  ffi::DataType type;
  Shape shape;
  std::vector<char> bytes = std::vector<char>(count_of(shape) * ffi::ByteWidth(type));

  template <class Visit>
  auto visit(Visit f) {
    const auto as = [&]<class T>(T) { return f(reinterpret_cast<T*>(bytes.data())); };
    switch (type) {
      case ffi::F32:
      case ffi::C64: return as(float{});
      case ffi::F64: return as(double{});
      case ffi::S32: return as(int32_t{});
      case ffi::S64: return as(int64_t{});
      default: return as(int8_t{});
    }
  }
  double get(int64_t i) {
    return visit([=](auto* data) { return double(data[i]); });
  }
  void set(int64_t i, double value) {
    if (type == ffi::BF16) {
      const float wide = value;
      std::memcpy(&bytes[2 * i], reinterpret_cast<const char*>(&wide) + 2, 2);
    } else {
      visit([=](auto* data) { data[i] = value; });
    }
  }
};

// Presents arrays as XLA presents buffers.
struct Frame {
  std::deque<XLA_FFI_Buffer> buffers;
  std::vector<void*> pointers;
  std::vector<XLA_FFI_ArgType> arg_types;
  std::vector<XLA_FFI_RetType> ret_types;
  XLA_FFI_Args args{};
  XLA_FFI_Rets rets{};

  explicit Frame(std::vector<Array>& arrays)
      : arg_types(arrays.size(), XLA_FFI_ArgType_BUFFER),
        ret_types(arrays.size(), XLA_FFI_RetType_BUFFER) {
    for (Array& a : arrays) {
      pointers.push_back(&buffers.emplace_back(XLA_FFI_Buffer_STRUCT_SIZE, nullptr,
                                               XLA_FFI_DataType(a.type), a.bytes.data(),
                                               a.shape.size(), a.shape.data()));
    }
    args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(arrays.size()), arg_types.data(),
            pointers.data()};
    rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, int64_t(arrays.size()), ret_types.data(),
            pointers.data()};
  }
};

// The true result, or NaN if this program does not know the reduction or there is no one answer.
double true_result(std::string_view op, const std::vector<double>& terms) {
  double sum = 0, squares = 0, product = 1, exponentials = 0, large = 0;
  for (const double x : terms) {
    if (std::abs(x) > 100) {
      large += x;
    } else {
      sum += x, squares += x * x, product *= x, exponentials += std::exp(x);
    }
  }
  const double n = terms.size();
  const auto greatest = std::ranges::max_element(terms);
  if (op == "sum") return large + sum;
  if (terms.empty()) return NAN;
  if (op == "mean") return (large + sum) / n;
  if (op == "max") return *greatest;
  if (*greatest > 100 || *std::ranges::min_element(terms) < -100) return NAN;
  if (op == "l2_norm") return std::sqrt(squares);
  if (op == "var") return (squares * n - sum * sum) / (n * n);
  if (op == "logsumexp") return std::log(exponentials);
  if (op == "prod" && n < 15) return product;
  return NAN;
}

Shape random_shape(int rank, bool large) {
  Shape shape(rank);
  double bits = large ? 18.5 : below(15);
  for (int d = 0; d < rank; ++d) {
    const double share = d + 1 == rank ? bits : bits * below(100) / 100;
    shape[d] = below(50) ? int64_t(std::exp2(share)) + below(3) : 0;
    bits -= share;
  }
  std::ranges::shuffle(shape, generator);
  return shape;
}

// Returns how many results it checked.
int64_t run_one(const std::string& name, const Reduction& reduction) {
  const Signature& reducer = *reduction.reducer;
  const std::string op = name.substr(0, name.size() - 4);
  const bool pair = reduction.options.complex == Complex::kAsPair;
  const bool segments = reducer.operands == 1 && op.find("arg") == op.npos && below(3) == 0;
  const Shape shape = random_shape(segments ? 2 : 1 + below(4), below(8) == 0);

  const auto type_of = [](DType dtype) {
    return is_float(dtype) ? (size_of(dtype) == 4 ? ffi::F32 : ffi::F64)
                           : (size_of(dtype) == 4 ? ffi::S32 : ffi::S64);
  };
  const ffi::DataType narrow = is_float(reducer.input) && below(2) ? ffi::BF16 : ffi::S8;
  const ffi::DataType type = pair ? ffi::C64 : below(3) ? type_of(reducer.input) : narrow;
  std::vector<double> x(count_of(shape));
  for (double& value : x) value = below(7) - 3;
  if (type != ffi::S8 && is_float(reducer.input) && x.size() > 1 && below(2)) {
    const int64_t at = below(x.size() - 1);
    x[at] = 0x1p120, x[at + 1] = -0x1p120;
  }
  std::vector<Array> arguments{{type, shape}};
  for (size_t i = 0; i < x.size(); ++i) arguments[0].set(i, x[i]);

  Shape axes, kept = shape, thin = shape;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (below(2)) axes.push_back(d), kept[d] = 1;
    if (below(3) == 0) thin[d] = 1;
  }
  const bool masked = !segments && below(2);
  if (segments) {
    kept = {random_shape(1, false)[0] / std::max<int64_t>(shape[1] / 16, 1), shape[1]};
    std::vector<int> ids(shape[0]);
    for (int& id : ids) id = below(kept[0] + 2) - 1;
    if (below(2)) std::ranges::sort(ids);
    Array& stored = arguments.emplace_back(ffi::S32, Shape{shape[0]});
    for (size_t i = 0; i < ids.size(); ++i) stored.set(i, ids[i]);
  } else if (reducer.operands == 2 && !pair) {
    arguments.emplace_back(type, thin);
  }
  if (masked) {
    for (char& flag : arguments.emplace_back(ffi::PRED, thin).bytes) flag = below(4) > 0;
  }

  std::vector<Array> results(1 + below(reducer.outputs), {type_of(reducer.output), kept});
  const Frame in(arguments), out(results);
  const ffi::RemainingArgs args(&in.args, 0);
  const ffi::RemainingRets rets(&out.rets, 0);
  const InstructionSet& set = instruction_set();
  Helpers helpers;
  if (segments) {
    SegmentProblem problem;
    decode_segments(name, args, rets, rets.size(), set.registry, problem);
    run_segments(problem, static_cast<const Kernel&>(reducer), *set.staging, helpers);
  } else {
    Problem problem;
    decode(
        {name, {axes.data(), axes.size()}, {}, masked ? kHasMask : 0, 0, args, rets, rets.size()},
        Stage::kWhole, set.registry, problem);
    run(problem, static_cast<const Kernel&>(reducer), *set.staging, helpers);
  }

  const auto place_in = [&](const Shape& smaller, int64_t i) {
    int64_t place = 0, stride = 1;
    for (int d = shape.size() - 1; d >= 0; i /= shape[d], stride *= smaller[d--])
      place += i % shape[d] % smaller[d] * stride;
    return place;
  };
  std::vector<std::vector<double>> terms(count_of(kept));
  for (size_t i = 0; i < x.size(); ++i) {
    if (segments) {
      const int64_t id = arguments[1].get(i / shape[1]);
      if (id >= 0 && id < kept[0]) terms[id * shape[1] + i % shape[1]].push_back(x[i]);
    } else if (!masked || arguments.back().get(place_in(thin, i))) {
      terms[place_in(kept, i)].push_back(x[i]);
    }
  }
  int64_t checked = 0;
  for (size_t o = 0; o < terms.size(); ++o) {
    const double expected = true_result(op, terms[o]), actual = results[0].get(o);
    if (std::isnan(expected)) continue;
    const double slack =
        op == "sum" || op == "max" ? 0 : 0x1p-21 * std::max(std::abs(expected), 3.0);
    if (!(std::abs(actual - expected) <= slack)) {
      std::printf("%s on %s: output %zu is %g, not %g\n", name.c_str(), set.name, o, actual,
                  expected);
      std::exit(1);
    }
    ++checked;
  }
  return checked;
}

}  // namespace
}  // namespace jaxreduce::cpu

int main(int argc, char** argv) {
  using namespace jaxreduce;
  const int rounds = argc > 1 ? std::atoi(argv[1]) : 10;
  int64_t checked = 0;
  for (const std::string& name : cpu::available_instruction_sets()) {
    cpu::use_instruction_set(name);
    cpu::instruction_set().registry.for_each(
        [&](const std::string& op, const Reduction& reduction) {
          for (int i = 0; i < rounds * (op.starts_with("sum_f") ? 10 : 1); ++i)
            checked += cpu::run_one(op, reduction);
        });
  }
  const long long redone = cpu::counters.redone, tasks = cpu::counters.tasks;
  std::printf("checked %lld results; %lld took the slow path; %lld tasks\n", (long long)checked,
              redone, tasks);
  return checked == 0 || redone == 0 || tasks == 0;
}
