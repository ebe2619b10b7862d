// Folds rows straight into a table of states, for every reducer that has a segment form. It is
// compiled for each width of vector, and for single numbers, so that a narrow row wastes few lanes.
#include "cpu/runtime/table_fold.h"

#include "cpu/vector/float_mode.h"
#include "reducers/block.h"
#include "reducers/families.h"

namespace jaxreduce::inline JR_TARGET {
namespace {

template <class T>
class OneTerm : public BlockReading<OneTerm<T>, T> {
 public:
  static constexpr bool kGuarded = false;

  JR_INLINE explicit OneTerm(const char* from) : term_(ArrayBlock<T>(from, 1).raw(0)) {}

  JR_INLINE static int size() { return 1; }
  JR_INLINE Lanes<T> raw(int, int = kFirst) const { return term_; }
  JR_INLINE MaskOf<T> valid(int) const { return Lanes<IntOf<T>>(0) == 0; }
  JR_INLINE void visit_each(auto visit) const { visit(0); }
  JR_INLINE void peek_each(auto visit) const { visit(0); }
  JR_INLINE void peek_pairs(auto visit) const { visit(0, 0); }

  template <int kRun>
  JR_INLINE void for_each_run(auto visit) const {
    visit(*this);
  }

 private:
  Lanes<T> term_;
};

// Its name must differ from that in kernels.cc: GCC 12 merges the two instances of a Registrar.
template <class R>
struct TableFolding {
  using State = typename R::State;
  using Input = typename R::Input;
  using Words = Lanes<typename R::Word>;

  static void clear(char* table, int64_t states) {
    for (int64_t i = 0; i < states; ++i) reinterpret_cast<State*>(table)[i] = R::identity();
  }

  static void fold(char* table, const cpu::KeyedRows& shared_rows, const Options& shared_options) {
    const cpu::KeyedRows rows = shared_rows;  // copies that no store can alias
    const Options options = shared_options;
    const int groups = (rows.width + kLanes - 1) / kLanes;
    const char* terms = rows.terms;
    const auto fold_rows = [&](int groups) JR_LAMBDA {
#pragma GCC unroll 2
      for (int row = 0; row < rows.count; ++row, terms += rows.width * sizeof(Input)) {
        State* const states =
            reinterpret_cast<State*>(table) + size_t(rows.keys[row] - rows.first_key) * groups;
        for (int group = 0; group < groups; ++group) {
          const char* const from = terms + group * sizeof(Lanes<Input>);
          if (kLanes > 1) __builtin_prefetch(from + 2048, 0, 2);
          R::fold(states[group], OneTerm<Input>(from), options);
        }
      }
    };
    groups == 1 ? fold_rows(1) : fold_rows(groups);
  }

  static void to_planes(const char* table, int segments, int width, cpu::States to) {
    for (int segment = 0; segment < segments; ++segment) {
      for (int column = 0; column < width; column += kLanes) {
        char* const place = to.data + (segment * width + column) * sizeof(typename R::Word);
#pragma GCC unroll 8
        for (size_t word = 0; word < sizeof(State) / sizeof(Words);
             ++word, table += sizeof(Words)) {
          memcpy(place + word * to.plane, table, sizeof(Words));
        }
      }
    }
  }

  static constexpr cpu::TableFold describe() {
    cpu::TableFold table_fold{info_of<R, TableFolding>(), kLanes, mode_of<R>()};
    // Where a fold's fixed cost is high, single numbers are better sorted into vectors.
    if constexpr (R::kOperands == 1 && !R::kPositional && !kMergesInPlace<R> &&
                  (kLanes > 1 || R::kMinBlock <= 8)) {
      table_fold.clear = clear;
      table_fold.fold = fold;
      table_fold.to_planes = to_planes;
    }
    return table_fold;
  }

  static constexpr cpu::TableFold kValue = describe();
};

}  // namespace

void add_table_folds(Registry& registry) {
#define JR_REGISTER(family) register_##family(Registrar<TableFolding>{registry});
  JR_FOR_EACH_FAMILY(JR_REGISTER)
}

}  // namespace jaxreduce::inline JR_TARGET
