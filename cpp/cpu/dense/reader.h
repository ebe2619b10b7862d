// The reading stage: it presents any patch of the operands to a fold as vectors of the fold's type.
// What is already so is read in place; the rest passes through a tile in the first-level cache.
#pragma once

#include <span>

#include "cpu/dense/layout.h"

namespace jaxreduce::cpu {

// For lanes that no one stride describes: they lie in pieces of `length` neighbours.
struct Pieces {
  int length = 0;                  // 0 if there are none
  const int64_t* table = nullptr;  // where each piece starts,
  int64_t pitch = 0;               // or else how far apart they do

  bool operator==(const Pieces&) const = default;
};

// `runs` runs of `length` elements. Element i of run r is at origin + r * run_stride + i * stride,
// unless the operand's lanes lie in pieces.
struct Patch {
  enum Extent : uint8_t {
    kPartial,   // more runs follow these
    kComplete,  // none do, so the next patch lies beside this one
    kAtOnce,    // it is complete, and goes to Kernel::reduce
  };

  Offsets origin;
  Offsets run_stride;
  Offsets stride;
  int runs;
  int length;
  bool along = false;   // a run is one group's steps, not one step's groups
  bool ragged = false;  // the lanes past `length` belong to live outputs, and must be masked
  Extent extent = kPartial;
  Pieces pieces[kRoles] = {};
  // If given, run r is at run_order[r] * run_stride. The entries past the runs are prefetched.
  std::span<const uint32_t> run_order = {};
};

class Reader {
 public:
  explicit Reader(const Staging& staging) : staging_(staging) {}

  // Fills the streams and the extent of `panel`. A patch, padded, must fit in kTileBytes.
  void read(const Operand (&operands)[kRoles], const Patch& patch, const Kernel& kernel, bool truth,
            Panel& panel);

  // One operand alone. The result's steps are the patch's runs.
  Stream read_operand(const Operand& operand, int role, const Patch& patch, DType type) {
    return read_one({operand, type, false, role}, patch);
  }

  // To be called when the mask's table changes.
  void forget_mask() { staged_key_.runs = 0; }

 private:
  // A broadcast mask is the same for patch after patch, so the last one is kept.
  struct MaskKey {
    int64_t origin, run_stride, stride;
    Pieces pieces;
    int runs, length;
    bool ragged;

    bool operator==(const MaskKey&) const = default;
  };

  struct Source {
    const Operand& operand;
    DType type;
    bool truth;
    int role;
  };

  bool lies_in_vectors(const Operand& operand, const Patch& patch, int role) const;
  bool lies_in_rows(const Operand& operand, const Patch& patch) const;
  Stream read_rows(const Source& source, const Patch& patch);
  Stream read_one(const Source& source, const Patch& patch);
  Stream transpose(const Source& source, const Patch& patch);
  Stream collect(const Source& source, const Patch& patch);
  Stream gather(const Source& source, const Patch& patch, int runs, int length);
  void copy_pieces(const Source& source, const Patch& patch, int runs, char* to);
  Stream convert(const Source& source, const Runs& runs);

  const Staging& staging_;
  MaskKey staged_key_{};
  Stream staged_mask_;
  alignas(64) char tiles_[kRoles][kTileBytes + 64];
  // Holds a patch before its last step, as elements of up to twice the fold's size.
  alignas(64) char spare_[2 * kTileBytes + 64];
};

}  // namespace jaxreduce::cpu
