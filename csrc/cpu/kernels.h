// The CPU kernels' entry points. Every kernel file is compiled once for each instruction set.
#pragma once

#include "common/attention.h"
#include "common/dropout.h"
#include "common/indices.h"
#include "common/sample.h"
#include "common/sddmm.h"
#include "common/spmm.h"
#include "cpu/expand_rows.h"
#include "cpu/scatter.h"
#include "cpu/sort.h"
#include "cpu/spspmm.h"
#include "cpu/transpose.h"

// In the order of SCALAR_TYPES in gnnsparse/kernels/scalars.py.
enum class ScalarType { float32, float64, float16, bfloat16, int64, complex64, complex128 };

struct LaunchConfig {
  ScalarType type;
  int thread_count;
};

#define DECLARE_KERNELS(instruction_set)            \
  namespace instruction_set {                       \
  void run(const PlanArgs&, LaunchConfig);          \
  void run(const GatherColumnsArgs&, LaunchConfig); \
  void run(const IndicesArgs&, LaunchConfig);       \
  void run(const SortArgs&, LaunchConfig);          \
  void run(const ExpandRowsArgs&, LaunchConfig);    \
  void run(const TransposeArgs&, LaunchConfig);     \
  void run(const ScatterArgs&, LaunchConfig);       \
  void run(const SampleArgs&, LaunchConfig);        \
  void run(const DropoutArgs&, LaunchConfig);       \
  void run(const SpmmArgs&, LaunchConfig);          \
  void run(const SddmmArgs&, LaunchConfig);         \
  void run(const AttentionArgs&, LaunchConfig);     \
  void run(const CountArgs&, LaunchConfig);         \
  void run(const FillArgs&, LaunchConfig);          \
  void run(const MaskedArgs&, LaunchConfig);        \
  }

DECLARE_KERNELS(portable)
DECLARE_KERNELS(avx2)
DECLARE_KERNELS(avx512)

// Calls body with a value of the C++ type that corresponds to `type`.
template <class Body>
static void dispatch_scalar_type(ScalarType type, Body body) {
  switch (type) {
    case ScalarType::float32:
      return body(float{});
    case ScalarType::float64:
      return body(double{});
    case ScalarType::float16:
      return body(Half{});
    case ScalarType::bfloat16:
      return body(BFloat16{});
    case ScalarType::int64:
      return body(i64{});
    case ScalarType::complex64:
      return body(Complex64{});
    case ScalarType::complex128:
      return body(Complex128{});
  }
}
