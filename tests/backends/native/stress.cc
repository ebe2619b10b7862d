// Runs every reduction on random shapes, with buffers of exactly their size and real threads. It
// needs no Python, so it serves the sanitizers and other architectures. Terms are small integers,
// among large ones that cancel, so plain loops give the true results.
#include <algorithm>
#include <cmath>
#include <complex>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include "arrays.h"
#include "cpu/dense/driver.h"
#include "cpu/runtime/counters.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/segments/driver.h"
#include "ffi/call.h"

namespace jaxreduce::cpu {
namespace {

struct Element {
  double x;
  double y;          // the second operand, or the imaginary part
  int64_t position;  // among the output's elements, masked ones included
};

// The first output of a kernel, or NaN where the terms give it no one value.
double true_result(const NamedKernel& reduction, const std::vector<Element>& terms, bool segments) {
  const std::string_view op = reduction.name.op;
  const bool packed = reduction.name.variant == Variant::kPacked;
  const bool is_exact = reduction.name.variant != Variant::kInexact;
  const Options& options = reduction.options;
  const bool pair = options.complex == Complex::kAsPair && !packed;
  const double n = terms.size(), wrap = std::exp2(8 * size_of(reduction.reducer->input));
  // Large terms are added apart, so that they cancel exactly.
  const auto sum = [&](auto term_of) {
    double small = 0, large = 0;
    for (const Element& e : terms) (std::abs(e.x) > 100 ? large : small) += term_of(e);
    return large + small;
  };
  const auto value = [&](const Element& e) {
    return e.x + (options.is_unsigned && e.x < 0) * wrap;
  };
  const auto size = [&](const Element& e) { return std::hypot(e.x, pair * e.y); };
  const auto powers = [&](int k) { return sum([&](auto e) { return std::pow(size(e), k); }); };
  const auto finished = [&](double total, int degree) {
    if (options.divide) total = n == 0 && options.empty_is_zero ? 0 : total / n;
    return options.root ? std::pow(total, 1.0 / degree) : total;
  };
  const auto is_any_of = [&](auto... names) { return ((op == names) || ...); };

  if (is_exact && is_any_of("sum", "mean", "mean_or_zero")) return finished(sum(value), 1);
  if (is_any_of("l1_norm")) return powers(1);
  if (is_any_of("sum_squares", "l2_norm")) return finished(powers(2), 2);
  if (is_any_of("l3_norm")) return finished(powers(3), 3);
  if (is_any_of("dot")) return sum([](auto e) { return e.x * e.y; });
  if (is_any_of("softmax_dot")) return sum([](auto e) { return (e.x <= 0) * e.x * e.y; });
  if (is_any_of("count_nonzero", "any", "all")) {
    const double nonzero = sum([](auto e) { return e.x != 0; });
    return op == "any" ? nonzero > 0 : op == "all" ? nonzero == n : nonzero;
  }
  if (terms.empty()) return NAN;
  if (is_any_of("average"))
    return sum([](auto e) { return e.x * e.y; }) / sum([](auto e) { return e.y; });
  if (op == "top_two" || (reduction.reducer->first_read && (packed || !segments))) {
    // The others need the runner-up as their second operand. run_sequences checks them.
    if (op != "top_two" || terms.size() < 2) return NAN;
    std::vector<Element> ordered = terms;
    std::ranges::partial_sort(ordered, ordered.begin() + 2, std::greater{}, &Element::x);
    return ordered[1].x;
  }
  if (is_any_of("max", "softmax", "min", "argmax", "argmin")) {
    const Element best = *std::ranges::max_element(terms, {}, [&](const Element& e) {
      const std::pair key{options.is_unsigned && e.x < 0, e.x};
      return options.lowest ? std::pair{!key.first, -key.second} : key;
    });
    return reduction.reducer->positional ? best.position : best.x;
  }
  if (powers(1) > 1e30) return NAN;  // the rest are not exact
  if (is_any_of("sum", "mean")) return finished(sum(value), 1);
  if (is_any_of("split_norm", "scaled_norm")) return std::sqrt(powers(2));
  if (is_any_of("squared_distance", "var_about", "std_about")) {
    return finished(sum([](auto e) { return std::pow(e.x - e.y, 2); }), 2);
  }
  if (is_any_of("var", "std")) {
    // If only some of the terms wrap, the small differences among them no longer show.
    const double wrapped = options.is_unsigned * sum([](auto e) { return e.x < 0; }) / n;
    if (wrapped > 0 && wrapped < 1) return finished(n * wrapped * (1 - wrapped) * wrap * wrap, 2);
    const double total =
        std::hypot(sum([](auto e) { return e.x; }), pair * sum([](auto e) { return e.y; }));
    return finished(std::max(std::round(n * powers(2) - total * total), 0.0) / n, 2);
  }
  if (is_any_of("logsumexp")) return std::log(sum([](auto e) { return std::exp(e.x); }));
  if (is_any_of("weighted_logsumexp"))
    return std::log(sum([](auto e) { return e.y * std::exp(e.x); }));
  if (is_any_of("prod")) {
    std::complex<double> product = 1;
    for (const Element& e : terms) product *= std::complex(e.x, pair * e.y);
    return n < 12 ? product.real() : NAN;
  }
  return NAN;  // a newer operation is still run, for the sanitizers
}

// Calls a kernel as a handler does. With no stage, it is the segment target.
void call_kernel(Call call, std::optional<Stage> stage, std::vector<Array>& arguments,
                 std::vector<Array>& results) {
  const Frame in(arguments), out(results);
  call.args = {&in.args, 0}, call.arg_count = arguments.size();
  call.rets = {&out.rets, 0}, call.ret_count = results.size();
  const InstructionSet& set = instruction_set();
  Helpers helpers;
  if (stage) {
    Problem problem;
    const ReducerInfo& reducer = decode(call, *stage, set.registry, problem);
    const Kernel& kernel = static_cast<const Kernel&>(reducer);
    run(problem, kernel, *kernel.staging, helpers);
  } else {
    SegmentProblem problem;
    const ReducerInfo& reducer = decode_segments(call, Stage::kWhole, set.registry, problem);
    const Kernel& kernel = static_cast<const Kernel&>(reducer);
    run_segments(problem, kernel, instruction_set_of(kernel), helpers);
  }
}

// The way of a sharded call: to states, and from them to results, on the slow path if need be.
void call_in_two_stages(Call call, const ReducerInfo& reducer, std::vector<Array> arguments,
                        std::vector<Array>& results) {
  const int64_t outputs = count_of(results[0].shape);
  const ReducerInfo& path = call.flags & kUseSlowPath ? *reducer.slow_path : reducer;
  std::vector<Array> states{{ffi::U32, {1, outputs, round_up(path.state_bytes, 8) / 4}}};
  arguments.push_back({ffi::S32, {}});  // the page
  call_kernel(call, Stage::kPartial, arguments, states);
  arguments.pop_back();

  Call combine = call;
  combine.axes = {}, combine.flags &= kUseSlowPath;
  results.push_back({ffi::PRED, {outputs}});
  call_kernel(combine, Stage::kCombine, states, results);
  const bool undecided = std::ranges::count(results.back().bytes, 1);
  results.pop_back();
  call.flags |= kUseSlowPath;
  if (undecided) call_in_two_stages(call, reducer, arguments, results);
}

// Returns how many results it checked.
int64_t run_one(const std::string& name, const NamedKernel& reduction) {
  const ReducerInfo& reducer = *reduction.reducer;
  const bool pair = reduction.options.complex == Complex::kAsPair;
  const bool segments =
      (pair || reducer.operands == 1 || reducer.first_read) && !reducer.positional && below(3) == 0;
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

  Shape axes, kept = shape, thin = shape, reduced(shape.size(), 1);
  for (size_t d = 0; d < shape.size(); ++d) {
    if (below(2)) axes.push_back(d), std::swap(kept[d], reduced[d]);
    if (below(3) == 0) thin[d] = 1;
  }
  const Shape y_shape = pair ? shape : thin;
  std::vector<double> y(count_of(y_shape));
  for (double& value : y) value = 1 + below(3);

  std::vector<Array> arguments{{type, shape}};
  for (size_t i = 0; i < x.size(); ++i) {
    arguments[0].set(pair ? 2 * i : i, x[i]);
    if (pair) arguments[0].set(2 * i + 1, y[i]);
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
    Array& stored = arguments.emplace_back(type, thin);
    for (size_t i = 0; i < y.size(); ++i) stored.set(i, y[i]);
  }
  if (masked) {
    for (char& flag : arguments.emplace_back(ffi::PRED, thin).bytes) flag = below(4) > 0;
  }

  std::vector<Array> results(1 + below(reducer.outputs), {type_of(reducer.output), kept});
  const Frame none(arguments);
  const Call call{.args = {&none.args, 0},
                  .rets = {&none.rets, 0},
                  .op = name,
                  .axes = {axes.data(), axes.size()},
                  .flags = masked ? kHasMask : 0};
  if (segments) {
    call_kernel(call, std::nullopt, arguments, results);
  } else if (count_of(kept) < 5000 && below(3) == 0) {
    call_in_two_stages(call, reducer, arguments, results);
  } else {
    call_kernel(call, Stage::kWhole, arguments, results);
  }

  const auto place_in = [&](const Shape& smaller, int64_t i) {
    int64_t place = 0, stride = 1;
    for (int d = shape.size() - 1; d >= 0; i /= shape[d], stride *= smaller[d--])
      place += i % shape[d] % smaller[d] * stride;
    return place;
  };
  std::vector<std::vector<Element>> terms(count_of(kept));
  for (size_t i = 0; i < x.size(); ++i) {
    const Element element{x[i], y[place_in(y_shape, i)], place_in(reduced, i)};
    if (segments) {
      const int64_t id = arguments[1].get(i / shape[1]);
      if (id >= 0 && id < kept[0]) terms[id * shape[1] + i % shape[1]].push_back(element);
    } else if (!masked || arguments.back().get(place_in(thin, i))) {
      terms[place_in(kept, i)].push_back(element);
    }
  }
  int64_t checked = 0;
  for (size_t o = 0; o < terms.size(); ++o) {
    const double wanted = true_result(reduction, terms[o], segments), actual = results[0].get(o);
    if (std::isnan(wanted)) continue;
    const double expected = results[0].type == ffi::F32 ? float(wanted) : wanted;
    const bool exact =
        !is_float(reducer.output) || reduction.name.stored == std::string_view("sum");
    const double slack = exact ? 0 : 0x1p-21 * std::max(std::abs(expected), 3.0);
    if (actual != expected && !(std::abs(actual - expected) <= slack)) {
      std::printf("%s on %s: output %zu is %g, not %g\n", name.c_str(), instruction_set().name, o,
                  actual, expected);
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
    for (int i = 0; i < 20 * rounds; ++i) checked += cpu::run_sequences();
    cpu::instruction_set().registry.for_each(
        [&](const std::string& op, const NamedKernel& reduction) {
          const bool common = op.starts_with("sum_f");
          for (int i = 0; i < rounds * (common ? 4 : 1); ++i)
            checked += cpu::run_one(op, reduction);
          // A few rounds may bring no sum that cancels.
          for (int i = 0; common && cpu::counters.redone == 0 && i < 1000; ++i)
            checked += cpu::run_one(op, reduction);
        });
  }
  const long long redone = cpu::counters.redone, tasks = cpu::counters.tasks;
  std::printf("checked %lld results; %lld took the slow path; %lld tasks\n", (long long)checked,
              redone, tasks);
  return checked == 0 || redone == 0 || tasks == 0;
}
