// SpMM (contract: common/spmm.h). A tile of the output row stays in registers during the loop over the row's entries.
#include "cpu/kernels.h"
#include "cpu/rows.h"
#include "cpu/simd.h"
#include "cpu/spmv.h"

namespace INSTRUCTION_SET {
namespace {

// Accumulator registers when one tile covers the row, when several do, and for min and max, which also hold
// arg_indices.
constexpr int kOneTileRegisters = kVectorBytes == 64 ? 16 : 13;
constexpr int kTileRegisters = kVectorBytes == 64 ? 16 : 8;
constexpr int kOtherRegisters = 4;
// An output this large is evicted before it is read, so it is written with non-temporal stores.
constexpr i64 kStreamedBytes = 16 << 20;

// A tile is Packs packs wide. If the width is not a multiple of that, the last tile and the last pack are shifted back
// and overlap their predecessors. Narrow is for rows narrower than one pack.
template <class P, Reduce R, int Packs, bool Narrow>
class Tiles {
  using T = typename P::Scalar;
  using A = Acc<T>;
  using Lanes = typename P::Lanes;
  using Entries = EntryPack<T>;
  using ArgIndices = typename Entries::Lanes;
  static constexpr i64 kWidth = Packs * P::kLanes;

  const SpmmArgs args_;  // a local copy, which no store can alias
  const i64 last_pack_;
  const bool use_streaming_;

  static i64 get_output_bytes(const SpmmArgs& args) { return args.plan.task_count * args.width * sizeof(T); }

  explicit Tiles(const SpmmArgs& args)
      : args_(args),
        last_pack_(Narrow ? 0 : minimum(kWidth, args.width) - P::kLanes),
        use_streaming_(get_output_bytes(args) >= kStreamedBytes &&
                       (u64(args.out) | args.width * sizeof(T)) % kCacheLine == 0) {}

  i64 get_pack_offset(int pack) const { return pack == Packs - 1 ? last_pack_ : i64(pack) * P::kLanes; }

  template <class Q>
  KERNEL_INLINE typename Q::Lanes load(const typename Q::Scalar* from, const typename Q::Scalar* end) {
    return Narrow ? load_clamped<Q>(from, end) : Q::load(from);
  }

  MEMBER_INLINE Lanes add_bias_pack(Lanes total, Lanes bias) const {
    if constexpr (P::kLanes == 1) {
      return add_bias(args_, total, bias);
    } else {
      return multiply_add(P::broadcast(args_.beta), bias, multiply_add(P::broadcast(args_.alpha), total, Lanes{}));
    }
  }

  template <class Scalar, class Store>
  MEMBER_INLINE void store(Scalar* row, Store store_pack) const {
#pragma GCC unroll 16
    for (int pack = 0; pack < Packs; ++pack) {
      Scalar full_pack[P::kLanes];
      store_pack(Narrow ? full_pack : row + get_pack_offset(pack), pack);
      for (int lane = 0; Narrow && lane < P::kLanes && lane < args_.width; ++lane) row[lane] = full_pack[lane];
    }
  }

  template <bool IsSimpleSum, class Weight>
  MEMBER_INLINE void reduce_tile(Task task, const i32* columns, const i32* prefetch_columns, i64 start,
                                 Weight weight) const {
    const i64 stride = args_.stride, begin = get_first_entry(task), count = get_length(task);
    const T* x = static_cast<const T*>(args_.x) + start;
    const T* x_end = static_cast<const T*>(args_.x) + args_.x_row_count * stride;
    const i64 last_feature = (Narrow ? args_.width : last_pack_ + P::kLanes) - 1;

    Lanes totals[Packs];
    [[maybe_unused]] ArgIndices arg_indices[Packs];
#pragma GCC unroll 16
    for (int pack = 0; pack < Packs; ++pack) {
      totals[pack] = Lanes{};
      if constexpr (is_extremum<R>) {
        if (count) totals[pack] = P::broadcast(get_reduction_identity<R, A>());
        arg_indices[pack] = ArgIndices{} + i32(begin);
      }
    }

    for (i64 k = 0; k < count; ++k) {
      prefetch(x + prefetch_columns[k] * stride, kWidth * sizeof(T));
      __builtin_prefetch(x + prefetch_columns[k] * stride + last_feature);  // in case the row starts within a line
      if (R == Reduce::selected && args_.entry_ids)
        prefetch(args_.arg_indices + start + prefetch_columns[k] * stride, kWidth * 4);
      const Lanes scale = P::broadcast(weight(begin + k));
      const T* source = x + columns[k] * stride;
#pragma GCC unroll 16
      for (int pack = 0; pack < Packs; ++pack) {
        const Lanes features = load<P>(source + get_pack_offset(pack), x_end);
        if constexpr (is_extremum<R>) {
          const Lanes term = scale * features;
          const auto is_better = should_replace<R>(term, totals[pack]);
          totals[pack] = is_better ? term : totals[pack];
          arg_indices[pack] = __builtin_convertvector(is_better, ArgIndices) ? i32(begin + k) : arg_indices[pack];
        } else if constexpr (R == Reduce::selected) {
          const i32* row = args_.arg_indices + (args_.entry_ids ? columns[k] : task.row) * stride;
          const ArgIndices selected_ids = load<Entries>(row + start + get_pack_offset(pack), row + stride);
          totals[pack] += zero_unless(selected_ids == (args_.entry_ids ? args_.entry_ids[begin + k] : i32(begin + k)),
                                      scale * features);
        } else {
          totals[pack] = multiply_add(scale, features, totals[pack]);
        }
      }
    }

    const bool is_unsplit = __builtin_expect(task.partial_index == kUnsplitRow, 1);
    const i64 target = (is_unsplit ? task.row : task.partial_index) * args_.width + start;
    if constexpr (is_extremum<R>) {
      i32* row = is_unsplit ? args_.arg_indices : args_.partial_arg_indices;
      if (args_.arg_indices) store(row + target, [&](i32* to, int pack) { write(to, arg_indices[pack]); });
    }
    if (!is_unsplit) {
      return store(static_cast<A*>(args_.partial) + target,
                   [&](A* to, int pack) { P::store_unrounded(to, totals[pack]); });
    }
    if (!IsSimpleSum && R == Reduce::sum && args_.reduce == Reduce::mean) {
#pragma GCC unroll 16
      for (int pack = 0; pack < Packs; ++pack) totals[pack] = totals[pack] / Real<T>(maximum<i64>(count, 1));
    }
    if (!IsSimpleSum && R == Reduce::sum && args_.bias) {
      const T* row = static_cast<const T*>(args_.bias) + task.row * args_.bias_stride;
#pragma GCC unroll 16
      for (int pack = 0; pack < Packs; ++pack) {
        totals[pack] = add_bias_pack(totals[pack], load<P>(row + start + get_pack_offset(pack), row + args_.width));
      }
    }
    T* out = static_cast<T*>(args_.out) + target;
    if (!IsSimpleSum && !Narrow && use_streaming_)
      return store(out, [&](T* to, int pack) { stream(to, P::round(totals[pack])); });
    store(out, [&](T* to, int pack) { write(to, P::round(totals[pack])); });
  }

  template <bool IsSimpleSum, class Weight>
  MEMBER_INLINE void process_chunk(const Chunk chunk, Weight weight) const {
    const i64 width = args_.width, last_tile = maximum<i64>(width - kWidth, 0);
    const Task* lookahead = chunk.first + kTaskPrefetchDistance;
    chunk.visit_tasks(get_prefetch_distance(kWidth * sizeof(T)), [&](Task task, const i32* columns,
                                                                     const i32* prefetch_columns) LAMBDA_INLINE {
      if (!IsSimpleSum && args_.plan.col_offsets && lookahead < chunk.last) {  // see kTaskPrefetchDistance
        __builtin_prefetch(static_cast<const char*>(args_.value) +
                           get_first_entry(*lookahead) * (args_.value_is_half ? sizeof(T) : sizeof(A)));
        if (!use_streaming_) prefetch_row(static_cast<T*>(args_.out), lookahead->row, width);
        ++lookahead;
      }
      i64 start = 0;
      do {
        reduce_tile<IsSimpleSum>(task, columns, prefetch_columns, IsSimpleSum ? 0 : minimum(start, last_tile), weight);
      } while (!IsSimpleSum && !Narrow && (start += kWidth) < width);
    });
    if (!IsSimpleSum && use_streaming_) finish_streaming();
  }

  template <bool IsSimpleSum>
  __attribute__((noinline)) static void run_variant(const SpmmArgs& args, Chunk chunk) {
    const Tiles tiles(args);
    if (sizeof(T) == 2 && args.value_is_half) {
      return tiles.process_chunk<IsSimpleSum>(
          chunk, [value = static_cast<const T*>(args.value)](i64 e) { return widen(value[e]); });
    }
    static constexpr A kOne{1};
    const A* value = args.value ? static_cast<const A*>(args.value) : &kOne;
    tiles.process_chunk<IsSimpleSum>(
        chunk, [value, mask = args.value ? i64(-1) : 0](i64 e) { return read<A>(value + (e & mask)); });
  }

 public:
  static void run(const SpmmArgs& args, Chunk chunk) {
    constexpr bool kTuned = R == Reduce::sum && !is_complex<T> && sizeof(T) <= 4;
    // Every branch is measurable on rows of two or three entries, so the most common case has a specialized loop.
    const bool is_simple_sum =
        args.reduce == Reduce::sum && !args.bias && args.width <= kWidth && get_output_bytes(args) < kStreamedBytes;
    kTuned&& is_simple_sum ? run_variant<kTuned>(args, chunk) : run_variant<false>(args, chunk);
  }
};

using RunChunk = void (*)(const SpmmArgs&, Chunk);

template <class P, Reduce R, int MaxPacks>
RunChunk select_tile_size(i64 pack_count) {
  if constexpr (MaxPacks > 1) {
    if (pack_count < MaxPacks) return select_tile_size<P, R, MaxPacks - 1>(pack_count);
  }
  return Tiles<P, R, MaxPacks, false>::run;
}

// Selects the minimum number of equally sized tiles that cover the width.
template <class P, Reduce R>
RunChunk select_tiles(i64 width) {
  using T = typename P::Scalar;
  if constexpr (P::kLanes > 1) {
    if (width < P::kLanes) return Tiles<P, R, 1, true>::run;
  }
  constexpr bool kWide = R == Reduce::sum && !is_same<T, i64>;
  constexpr int kMaxSingleTilePacks =
      (kWide ? (sizeof(T) <= 4 ? kOneTileRegisters : 8) : kOtherRegisters) / P::kRegisters;
  if constexpr (is_same<P, BFloat16Pairs> && kOneTileRegisters % 2) {  // single packs can fill the odd register
    const bool fill_one_tile = ceil_div(width, Pack<T>::kLanes) == kOneTileRegisters;
    if (fill_one_tile) return Tiles<Pack<T>, R, kOneTileRegisters, false>::run;
  }
  const i64 pack_count = ceil_div(width, P::kLanes),
            max_packs = minimum(kMaxSingleTilePacks, kTileRegisters / P::kRegisters);
  return select_tile_size<P, R, kMaxSingleTilePacks>(
      pack_count <= kMaxSingleTilePacks ? pack_count : ceil_div(pack_count, ceil_div(pack_count, max_packs)));
}

template <class P, Reduce R>
void spmm(const SpmmArgs& args, int thread_count) {
  using T = typename P::Scalar;
  const RunChunk run_chunk =
      R == Reduce::sum && args.width == 1 ? select_spmv_kernel<T>(args) : select_tiles<P, R>(args.width);
  visit_chunks(args.plan, args.width, thread_count, [&](Chunk chunk) { run_chunk(args, chunk); });

  const i64 long_row_count = args.plan.long_row_count;
  if (long_row_count == 0) return;
#pragma omp parallel for schedule(dynamic) num_threads(thread_count) if (long_row_count * args.width > 1024)
  for (i64 index = 0; index < long_row_count; ++index) {
    for (i64 feature = 0; feature < args.width; ++feature)
      combine_splits<R, T>(args, args.plan.long_rows[index], feature);
  }
}

}  // namespace

void run(const SpmmArgs& args, LaunchConfig launch) {
  dispatch_scalar_type(launch.type, [&](auto scalar) {
    using T = decltype(scalar);
    if constexpr (!is_complex<T>) {
      if (args.reduce == Reduce::min) return spmm<Pack<T>, Reduce::min>(args, launch.thread_count);
      if (args.reduce == Reduce::max) return spmm<Pack<T>, Reduce::max>(args, launch.thread_count);
    }
    if constexpr (!is_complex<T> && !is_same<T, i64>) {  // only gradients use Reduce::selected
      if (args.reduce == Reduce::selected) return spmm<Pack<T>, Reduce::selected>(args, launch.thread_count);
    }
    spmm<FastestPack<T>, Reduce::sum>(args, launch.thread_count);
  });
}

}  // namespace INSTRUCTION_SET
