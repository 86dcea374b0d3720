// Shared by the sparse products: a warp's iteration over the terms of one result row.
#pragma once

#include "common/spspmm.h"
#include "cuda/rows.cuh"

constexpr int kWarpSize = 32;

KERNEL_INLINE int get_lane_index() { return threadIdx.x % kWarpSize; }

// Inclusive prefix sum of x across the warp.
template <class Count>
KERNEL_INLINE Count scan_warp(Count x) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const Count prefix = __shfl_up_sync(kFullWarpMask, x, step);
    if (get_lane_index() >= step) x += prefix;
  }
  return x;
}

// Each lane holds a run of entries. This concatenates the runs, so that every lane can process one entry.
class ConcatenatedRuns {
  i64 shift_;  // entry index minus concatenated position, for this lane's run
  int end_;

 public:
  int total;

  __device__ ConcatenatedRuns(i64 begin, int length) {
    end_ = scan_warp(length);
    shift_ = begin - (end_ - length);
    total = shuffle_from_lane<kWarpSize>(end_, kWarpSize - 1);
  }

  // The lane whose run contains `position`. All lanes of the warp must call this and get_entry().
  __device__ int find_lane(int position) const {
    int lane = 0;
#pragma unroll
    for (int step = kWarpSize / 2; step > 0; step /= 2) {
      if (shuffle_from_lane<kWarpSize>(end_, lane + step - 1) <= position) lane += step;
    }
    return lane;
  }

  __device__ i64 get_entry(int position, int source_lane) const {
    return shuffle_from_lane<kWarpSize>(shift_, source_lane) + position;
  }
};
