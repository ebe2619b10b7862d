#include "cpu/dense/reader.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/dense/tuning.h"

namespace jaxreduce::cpu {
namespace {

// Far enough ahead to cover the latency of memory, and to cross into the next page in time.
constexpr ptrdiff_t kPrefetchBytes = 4096;

constexpr auto kAllTrue = [] {
  std::array<char, kMaxTileLanes> mask;
  mask.fill(1);
  return mask;
}();
alignas(64) constexpr int32_t kTrueVector[kMaxLanes] = {1, 1, 1, 1, 1, 1, 1, 1,
                                                        1, 1, 1, 1, 1, 1, 1, 1};

// Where the patch after this one lies, in bytes.
ptrdiff_t next_patch(const Patch& patch, int role, int element_bytes) {
  const int64_t run_stride = patch.run_stride[role];
  if (patch.along) {
    const bool is_one_stream = patch.runs == 1 || run_stride <= patch.length + kMaxLanes;
    return is_one_stream ? kPrefetchBytes * (element_bytes == 8 ? 2 : 1) : kPrefetchBytes / 2;
  }
  if (patch.extent == Patch::kPartial) return patch.runs * run_stride * element_bytes;
  if (patch.length < run_stride) return patch.length * element_bytes;
  return std::max(patch.runs * run_stride * element_bytes, 2 * kPrefetchBytes);
}

template <class T>
void gather_runs(const char* data, const Patch& patch, int role, int runs, int length, char* tile) {
  T* __restrict to = reinterpret_cast<T*>(tile);
  const int64_t stride = patch.stride[role];
  for (int run = 0; run < runs; ++run, to += length) {
    const int64_t row = patch.run_order.empty() ? run : patch.run_order[run];
    const T* from = reinterpret_cast<const T*>(data) + row * patch.run_stride[role];
    if (stride == 0) {
      std::fill_n(to, length, *from);
    } else {
#pragma GCC unroll 4
      for (int i = 0; i < length; ++i) to[i] = from[i * stride];
    }
  }
}

}  // namespace

void Reader::read(const Operand (&operands)[kRoles], const Patch& patch, const Kernel& kernel,
                  bool truth, Panel& panel) {
  const bool at_once = patch.extent == Patch::kAtOnce;
  const bool guarded = operands[kMask].data || patch.ragged || panel.skip_nan;
  const DType stored = operands[kFirst].dtype;
  const bool in_vectors = patch.pieces[kFirst].length
                              ? staging_.padded(patch.length) == patch.length
                              : lies_in_vectors(operands[kFirst], patch, kFirst);
  truth = truth && stored != DType::kBool;
  const bool stays_narrow =
      kernel.narrow_dtypes >> int(stored) & 1 && in_vectors && !guarded && !truth;
  panel.stored = stays_narrow ? stored : kernel.input;
  panel.in_rows = at_once && lies_in_rows(operands[kFirst], patch);
  for (int role = 0; role < kernel.operands; ++role) {
    const Source source{operands[role], role == kFirst ? panel.stored : kernel.input, truth, role};
    panel.streams[role] = panel.in_rows ? read_rows(source, patch) : read_one(source, patch);
  }
  if (operands[kMask].data) {
    const MaskKey key{patch.origin[kMask], patch.run_stride[kMask],
                      patch.stride[kMask], patch.pieces[kMask],
                      patch.runs,          patch.length,
                      patch.ragged};
    if (key != staged_key_)
      staged_mask_ = read_one({operands[kMask], DType::kI32, false, kMask}, patch);
    staged_key_ = key;
    panel.streams[kMask] = staged_mask_;
  } else if (patch.ragged) {
    const Operand all{kAllTrue.data(), DType::kBool, kAllTrue.size()};
    panel.streams[kMask] =
        convert({all, DType::kI32, false, kMask}, {all.data, 0, 1, patch.length});
  } else {
    panel.streams[kMask] = {panel.skip_nan ? reinterpret_cast<const char*>(kTrueVector) : nullptr};
  }

  panel.steps = patch.runs;
  panel.groups = staging_.groups(patch.length);
  if (patch.along) {
    std::swap(panel.steps, panel.groups);
    for (Stream& stream : panel.streams) std::swap(stream.step_bytes, stream.group_bytes);
  }
}

// Lanes past the end of a run are masked or thrown away, so they only have to be readable.
bool Reader::lies_in_vectors(const Operand& operand, const Patch& patch, int role) const {
  const int64_t last_run = patch.origin[role] + (patch.runs - 1) * patch.run_stride[role];
  const bool in_order = patch.run_order.empty() || patch.run_stride[role] == 0;
  return !patch.pieces[role].length && in_order && patch.stride[role] == 1 &&
         last_run + staging_.padded(patch.length) <= operand.size;
}

bool Reader::lies_in_rows(const Operand& operand, const Patch& patch) const {
  const int64_t extent = staging_.padded(patch.length) * patch.runs + staging_.lanes;
  return patch.runs > 1 && !patch.pieces[kFirst].length && patch.run_stride[kFirst] == 1 &&
         patch.stride[kFirst] == patch.runs && patch.origin[kFirst] + extent <= operand.size;
}

Stream Reader::read_rows(const Source& source, const Patch& patch) {
  const Operand& operand = source.operand;
  const char* const data = operand.data + patch.origin[kFirst] * size_of(operand.dtype);
  const int bytes = size_of(source.type), group_bytes = staging_.lanes * patch.runs * bytes;
  if (is_stored_as(operand.dtype, source.type) && !source.truth) {
    return {data, bytes, group_bytes, kPrefetchBytes};
  }
  const int count = staging_.padded(patch.length) * patch.runs;
  const ptrdiff_t ahead = count * size_of(operand.dtype);
  return {convert(source, {data, 0, 1, count, ahead}).data, bytes, group_bytes};
}

// The result's steps are the patch's runs.
Stream Reader::read_one(const Source& source, const Patch& patch) {
  const Operand& operand = source.operand;
  const int role = source.role, lanes = staging_.lanes, bytes = size_of(operand.dtype);
  const int64_t origin = patch.origin[role], run_stride = patch.run_stride[role];
  const int64_t stride = patch.stride[role];
  const int runs = run_stride == 0 ? 1 : patch.runs;
  const bool needs_zeros = patch.ragged && role == kMask;
  if (patch.pieces[role].length) return gather(source, patch, runs, patch.length);
  if (!patch.run_order.empty() && run_stride != 0) {
    return stride == 1 ? collect(source, patch) : gather(source, patch, runs, patch.length);
  }

  if (stride == 1 || patch.length == 1) {
    const char* data = operand.data + origin * bytes;
    const ptrdiff_t ahead = next_patch(patch, role, bytes);
    if (is_stored_as(operand.dtype, source.type) && !source.truth &&
        lies_in_vectors(operand, patch, role)) {
      const bool near = prefetches_near && !patch.along && run_stride > patch.length &&
                        patch.length * bytes >= 4 * kNearBytes;
      return {data, run_stride * bytes, lanes * bytes, near ? kNearBytes : ahead};
    }
    return convert(source, {data, run_stride * bytes, runs, patch.length, ahead});
  }
  if (stride == 0 && !needs_zeros) {
    Stream repeated = gather(source, patch, runs, lanes);
    repeated.group_bytes = 0;
    return repeated;
  }
  if (run_stride == 1 && !needs_zeros) return transpose(source, patch);
  return gather(source, patch, runs, patch.length);
}

Stream Reader::convert(const Source& source, const Runs& runs) {
  char* tile = tiles_[source.role];
  staging_.convert(runs, source.operand.dtype, tile, source.type, source.truth);
  const int bytes = size_of(source.type);
  return {tile, runs.runs == 1 ? 0 : staging_.padded(runs.length) * bytes, staging_.lanes * bytes};
}

Stream Reader::transpose(const Source& source, const Patch& patch) {
  const Operand& operand = source.operand;
  const int lanes = staging_.lanes, from_bytes = size_of(operand.dtype),
            bytes = size_of(source.type);
  const int64_t origin = patch.origin[source.role], stride = patch.stride[source.role];
  const bool dense = stride == patch.runs;
  const ptrdiff_t ahead = patch.length * stride * from_bytes;
  const char* const data = operand.data + origin * from_bytes;
  Runs rows{data, stride * from_bytes, patch.length, patch.runs, dense ? ahead : 0};

  const int64_t end = origin + (patch.length - 1) * stride + patch.runs + 4;
  const bool converts = !is_stored_as(operand.dtype, source.type) || source.truth;
  if (converts && from_bytes == 4 && end <= operand.size) {  // before it is widened
    const ptrdiff_t pitch = staging_.padded(patch.length) * from_bytes;
    staging_.transpose(rows, from_bytes, spare_, pitch);
    const ptrdiff_t to_next = intptr_t(data) + ahead - intptr_t(spare_);
    return convert(source, {spare_, pitch, patch.runs, int(staging_.padded(patch.length)),
                            dense ? to_next : 0});
  }
  if (converts || end > operand.size) {
    const int64_t pitch = dense ? patch.runs : staging_.padded(patch.runs);
    if (patch.length * pitch * bytes > 2 * kTileBytes - 128) {
      return gather(source, patch, patch.runs, patch.length);
    }
    staging_.convert(dense ? Runs{rows.data, 0, 1, patch.length * patch.runs, ahead} : rows,
                     operand.dtype, spare_, source.type, source.truth);
    rows = {spare_, pitch * bytes, patch.length, patch.runs};
  }
  const ptrdiff_t tile_pitch = staging_.padded(patch.length) * bytes;
  staging_.transpose(rows, bytes, tiles_[source.role], tile_pitch);
  // The fold walks over as many bytes as the next patch has, so it can go on prefetching that.
  const char* const tile = tiles_[source.role];
  const ptrdiff_t to_next = intptr_t(data) + ahead - intptr_t(tile);
  return {tile, tile_pitch, lanes * bytes, dense && from_bytes == bytes ? to_next : 0};
}

Stream Reader::collect(const Source& source, const Patch& patch) {
  const int bytes = size_of(source.operand.dtype), length = patch.length * bytes;
  const auto run_at = [&](size_t r) {
    return source.operand.data +
           (patch.origin[source.role] + patch.run_order[r] * patch.run_stride[source.role]) * bytes;
  };
  const size_t ahead = std::clamp<int>(kPrefetchBytes / length, 1, 16);
  char* const tile = tiles_[source.role];
  const ptrdiff_t pitch = staging_.padded(patch.length) * size_of(source.type);
  for (int r = 0; r < patch.runs; ++r) {
    const char* const next = run_at(std::min(r + ahead, patch.run_order.size() - 1));
    __builtin_prefetch(next + length - 1, 0, 2);
    staging_.convert({run_at(r), 0, 1, patch.length, next - run_at(r)}, source.operand.dtype,
                     tile + r * pitch, source.type, source.truth);
  }
  return {tile, pitch, staging_.lanes * size_of(source.type)};
}

void Reader::copy_pieces(const Source& source, const Patch& patch, int runs, char* to) {
  const auto& [length, table, pitch] = patch.pieces[source.role];
  const int64_t origin = patch.origin[source.role], run_stride = patch.run_stride[source.role];
  const int bytes = size_of(source.operand.dtype), count = patch.length / length;
  const int piece_bytes = length * bytes;
  const char* const data = source.operand.data + origin * bytes;
  const int64_t end = origin + (runs - 1) * run_stride + (count - 1) * pitch + length;
  const bool may_overread = !table && (source.operand.size - end) * bytes >= 64;
  if (may_overread && run_stride == length && (piece_bytes == 4 || piece_bytes == 8) &&
      staging_.padded(count) == count) {
    return staging_.transpose({data, pitch * bytes, count, runs}, piece_bytes, to,
                              count * piece_bytes);
  }
  staging_.copy_pieces({data, run_stride * bytes, runs, table, count, piece_bytes,
                        table ? bytes : pitch * bytes, may_overread},
                       to);
}

Stream Reader::gather(const Source& source, const Patch& patch, int runs, int length) {
  const int bytes = size_of(source.operand.dtype);
  const char* const data = source.operand.data + patch.origin[source.role] * bytes;
  // Whole vectors of the right type need no second step.
  const bool is_final = is_stored_as(source.operand.dtype, source.type) && !source.truth &&
                        staging_.padded(length) == length;
  char* const to = is_final ? tiles_[source.role] : spare_;
  const Pieces& pieces = patch.pieces[source.role];
  if (pieces.length) {
    copy_pieces(source, patch, runs, to);
  } else {
    visit_size(bytes, [&]<class Bits>(Tag<Bits>) {
      gather_runs<Bits>(data, patch, source.role, runs, length, to);
    });
  }
  if (!is_final) return convert(source, {spare_, length * bytes, runs, length});
  // The fold walks over as many bytes as were gathered. Often the next ones follow them.
  const ptrdiff_t to_next = intptr_t(data) + (pieces.table ? pieces.table[0] * bytes : 0) +
                            runs * length * bytes - intptr_t(to);
  return {to, runs == 1 ? 0 : length * bytes, staging_.lanes * bytes,
          patch.extent == Patch::kPartial ? 0 : to_next};
}

}  // namespace jaxreduce::cpu
