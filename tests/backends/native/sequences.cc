// The stress test of the drivers that take no reducer from the registry, and of matrix products.
#include <cstdio>
#include <cstdlib>

#include "arrays.h"
#include "cpu/matmul/driver.h"
#include "cpu/sequences/drivers.h"

namespace jaxreduce::cpu {
namespace {

int64_t checked;

void expect(const char* what, double actual, double expected, double slack = 0) {
  ++checked;
  if (std::abs(actual - expected) <= slack || (std::isnan(actual) && std::isnan(expected))) return;
  std::printf("%s on %s: %g, not %g\n", what, instruction_set().name, actual, expected);
  std::exit(1);
}

template <class Checked>
void run_on_threads(const Checked& problem) {
  Helpers helpers;
  run(problem, instruction_set(), helpers);
}

// Small integers in one dtype, and results in the same or in float32.
struct Sample {
  explicit Sample(const Shape& shape)
      : dtype(below(3)   ? DType::kF32
              : below(2) ? DType::kF64
                         : DType::kBF16),
        array{dtype == DType::kBF16 ? ffi::BF16 : wide_type(), shape},
        values(count_of(shape)) {
    for (size_t i = 0; i < values.size(); ++i) set(i, below(41) - 20);
  }

  void set(int64_t i, double value) { array.set(i, values[i] = value); }
  ffi::DataType wide_type() const { return dtype == DType::kF64 ? ffi::F64 : ffi::F32; }
  DType wide() const { return dtype == DType::kF64 ? dtype : DType::kF32; }
  Operand operand() const { return {array.bytes.data(), dtype, int64_t(values.size())}; }

  DType dtype;
  Array array;
  std::vector<double> values;
};

Sequences sequences_of(const Sample& x, const std::vector<uint8_t>& mask) {
  const Shape& shape = x.array.shape;
  return {x.operand(), shape[0], shape[1], shape[2], mask.empty() ? nullptr : mask.data()};
}

std::vector<double> elements_of(const Sample& sample, const Sequences& x, int64_t sequence) {
  std::vector<double> elements;
  for (int64_t i = 0, at = x.start(sequence); i < x.length; ++i, at += x.inner) {
    if (!x.mask || x.mask[at]) elements.push_back(sample.values[at]);
  }
  return elements;
}

void check_cumsum(Sample sample) {
  const Sequences x = sequences_of(sample, {});
  // Three levels of magnitude are more than two doubles follow.
  if (x.size > 0 && x.length > 6) {
    for (int i = 1; i < 5; ++i)
      sample.set(i * x.inner, (i < 3 ? 1 : -1) * (i % 3 == 1 ? 0x1p120 : 0x1p60));
  }
  Array sums{sample.wide_type(), sample.array.shape};
  const bool reverse = below(2);
  run_on_threads(CumsumProblem{sequences_of(sample, {}),
                               reverse,
                               false,
                               nullptr,
                               {sums.bytes.data(), sample.wide()},
                               format_of(sample.wide())});
  for (int64_t sequence = 0; sequence < x.count(); ++sequence) {
    double levels[3] = {};
    for (int64_t i = 0; i < x.length; ++i) {
      const int64_t at = x.start(sequence) + (reverse ? x.length - 1 - i : i) * x.inner;
      const double term = sample.values[at];
      levels[(std::abs(term) > 100) + (std::abs(term) > 0x1p100)] += term;
      expect("cumsum", sums.get(at),
             levels[2]   ? levels[2]
             : levels[1] ? levels[1]
                         : levels[0],
             levels[1] ? 1024 : 0);
    }
  }
}

// A call may name a window that is longer than its sequences.
void check_moving(const Sample& sample) {
  const Sequences x = sequences_of(sample, {});
  const int64_t window = 1 + below(below(2) ? 9 : 2 * x.length + 1);
  const auto run_kind = [&](Moving kind) {
    Array found{sample.wide_type(), sample.array.shape};
    const Options options{.divide = kind == Moving::kVariance, .format = format_of(sample.wide())};
    run_on_threads(
        MovingProblem{x, kind, options, window, 1, true, {found.bytes.data(), sample.wide()}});
    return found;
  };
  Array sums = run_kind(Moving::kSum), variances = run_kind(Moving::kVariance);
  Array peaks = run_kind(Moving::kExtreme);
  for (int trial = 0; trial < 200 && x.size > 0; ++trial) {
    const int64_t last = below(x.length), at = x.start(below(x.count())) + last * x.inner;
    const int64_t count = std::min(window, last + 1);
    double sum = 0, squares = 0, peak = -INFINITY;
    for (int64_t i = 0; i < count; ++i) {
      const double term = sample.values[at - i * x.inner];
      sum += term, squares += term * term, peak = std::max(peak, term);
    }
    const double variance = (count * squares - sum * sum) / count / count;
    expect("moving sum", sums.get(at), sum);
    expect("moving variance", variances.get(at), variance, variance * 1e-7);
    expect("moving maximum", peaks.get(at), peak);
  }
}

void check_quantiles(const Sample& sample, const Sequences& x) {
  const float q[] = {0, 0.25, 0.5, 1};
  Array found{sample.wide_type(), {4, x.count()}};
  run_on_threads(QuantileProblem{.x = x,
                                 .q = {reinterpret_cast<const char*>(q), DType::kF32},
                                 .quantiles = 4,
                                 .results = {{found.bytes.data(), sample.wide()}},
                                 .result_count = 1,
                                 .format = format_of(sample.wide())});
  for (int64_t sequence = 0; sequence < x.count(); ++sequence) {
    std::vector<double> v = elements_of(sample, x, sequence);
    std::ranges::sort(v);
    for (int k = 0; k < 4; ++k) {
      const double place = q[k] * (v.size() - 1.0);
      const double true_value =
          v.empty() ? NAN : std::lerp(v[place], v[std::ceil(place)], place - std::floor(place));
      expect("quantile", found.get(k * x.count() + sequence), true_value);
    }
  }
}

void check_softmax(const Sample& sample, const Sequences& x) {
  Array peaks{sample.wide_type(), {x.count()}}, sums = peaks,
                                                found{sample.wide_type(), sample.array.shape};
  for (int64_t sequence = 0; sequence < x.count(); ++sequence) {
    double sum = 1e-30;
    for (double element : elements_of(sample, x, sequence)) sum += std::exp(element - 20);
    peaks.set(sequence, 20), sums.set(sequence, sum);
  }
  const bool given = x.inner > 1 || below(2);
  run_on_threads(SoftmaxProblem{.x = x,
                                .peaks = given ? peaks.bytes.data() : nullptr,
                                .scaled_sums = sums.bytes.data(),
                                .ids = {},
                                .options = {.for_softmax = true},
                                .probabilities = {found.bytes.data(), sample.wide()}});
  for (int64_t sequence = 0; sequence < x.count(); ++sequence) {
    for (int64_t i = 0, at = x.start(sequence); i < x.length; ++i, at += x.inner) {
      const double true_value =
          x.mask && !x.mask[at] ? 0 : std::exp(sample.values[at] - 20) / sums.get(sequence);
      expect("softmax", found.get(at), true_value, true_value * 1e-6);
    }
  }
}

void check_segment_softmax(const Sample& sample) {
  const int64_t rows = sample.array.shape[0],
                width = count_of(sample.array.shape) / std::max<int64_t>(rows, 1);
  const int64_t segments = below(9);
  Array peaks{sample.wide_type(), {segments, width}}, sums = peaks, ids{ffi::S8, {rows}};
  Array found{sample.wide_type(), sample.array.shape};
  for (int64_t i = 0; i < segments * width; ++i) peaks.set(i, 20 + i % 3), sums.set(i, 1 + i);
  for (int64_t row = 0; row < rows; ++row) ids.set(row, below(segments + 2) - 1);
  run_on_threads(SoftmaxProblem{.x = {sample.operand(), 1, rows, width},
                                .peaks = peaks.bytes.data(),
                                .scaled_sums = sums.bytes.data(),
                                .ids = {ids.bytes.data(), DType::kI8, rows},
                                .segments = segments,
                                .options = {},
                                .probabilities = {found.bytes.data(), sample.wide()}});
  for (int64_t at = 0; at < rows * width; ++at) {
    const int64_t id = ids.get(at / width), part = id * width + at % width;
    const double true_value = id < 0 || id >= segments
                                  ? 0
                                  : std::exp(sample.values[at] - peaks.get(part)) / sums.get(part);
    expect("segment softmax", found.get(at), true_value, true_value * 1e-6);
  }
}

// Adds the rows to records, and reads their sums back as the starts of cumsums of zeros.
void check_records(const Sample& sample) {
  const int64_t parts = sample.array.shape[0], count = sample.array.shape[1];
  const RecordLayout layout{Holds::kSums, sample.dtype == DType::kF64};
  std::vector<uint32_t> records(count * layout.words());
  run_on_threads(RecordProblem{layout, RecordAction::kAddTerms, count, records.data(),
                               records.data(), sample.operand(), parts, nullptr, layout});
  Array zeros{sample.wide_type(), {count}}, sums = zeros;
  const Sequences x{{zeros.bytes.data(), sample.wide(), count}, count, 1, 1};
  run_on_threads(CumsumProblem{x,
                               false,
                               false,
                               records.data(),
                               {sums.bytes.data(), sample.wide()},
                               format_of(sample.wide())});
  for (int64_t i = 0; i < count; ++i) {
    double sum = 0;
    for (int64_t part = 0; part < parts; ++part) sum += sample.values[part * count + i];
    expect("records", sums.get(i), sum);
  }
}

void check_matmul(const Shape& sizes) {
  const int64_t m = sizes[0] + 1, k = sizes[1] + 2, n = sizes[2] + 1;
  Sample a({m, k}), b({k, n});
  const bool transposed = below(2);
  const auto in_b = [&](int64_t term, int64_t column) {
    return transposed ? column * k + term : term * n + column;
  };
  for (int64_t row = 0; row < m; row += 1 + below(m))
    a.set(row * k, 0x1p80), a.set(row * k + 1, -0x1p80);
  for (int64_t column = 0; column < n; ++column) b.set(in_b(1, column), b.values[in_b(0, column)]);

  const DType dtype = std::max(a.wide(), b.wide());
  Array found{dtype == DType::kF64 ? ffi::F64 : ffi::F32, {m, n}};
  const InstructionSet& set = instruction_set();
  const NamedKernel& dot = *set.registry.find(dtype == DType::kF64 ? "dot_f64" : "dot_f32");
  MatmulProblem product{};
  Problem& dots = product.dots;
  dots.options = {.format = format_of(dtype)};
  dots.operands[kFirst] = a.operand(), dots.operands[kSecond] = b.operand();
  dots.results[0] = {found.bytes.data(), dtype}, dots.result_count = 1;
  PlanBuilder builder(dots.plan);
  builder.add_outer({k, {{1, in_b(1, 0), 0}}}, true);
  builder.add_outer({n, {{0, in_b(0, 1), 0}}}, false);
  builder.add_outer({m, {{k, 0, 0}}}, false);
  builder.finish();
  Helpers helpers;
  run_matmul(product, static_cast<const Kernel&>(*dot.reducer), set, helpers);
  for (int64_t i = 0; i < m * n; ++i) {
    double sum = 0;
    for (int64_t term = 0; term < k; ++term)
      sum += a.values[i / n * k + term] * b.values[in_b(term, i % n)];
    expect("product", found.get(i), dtype == DType::kF32 ? float(sum) : sum);
  }
}

}  // namespace

int64_t run_sequences() {
  checked = 0;
  Shape shape = random_shape(3, below(12) == 0);
  if (below(2)) shape = {shape[0], shape[1] * shape[2], 1};
  const Sample sample(shape);
  std::vector<uint8_t> mask(below(2) * sample.values.size());
  for (uint8_t& flag : mask) flag = below(4) > 0;
  check_cumsum(sample);
  check_moving(sample);
  check_quantiles(sample, sequences_of(sample, mask));
  check_softmax(sample, sequences_of(sample, mask));
  check_segment_softmax(Sample(random_shape(2, false)));
  check_records(Sample(random_shape(2, false)));
  check_matmul(random_shape(3, below(4) == 0));
  return checked;
}

}  // namespace jaxreduce::cpu
