// The Python module: selects an instruction set and passes a kernel its arguments. It does not depend on torch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <omp.h>

#include <cstring>

#include "cpu/kernels.h"

namespace nb = nanobind;

namespace {

// Narrowest first. The `instruction_set` argument of a kernel is an index into this list.
std::vector<std::string> get_instruction_sets() {
  std::vector<std::string> names{"portable"};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) {
    return names;
  }
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    names.push_back("avx512");
  }
#endif
  return names;
}

template <class Args>
void launch(int instruction_set, int type, int thread_count, const std::array<i64, sizeof(Args) / 8>& packed_args) {
  Args args;
  std::memcpy(&args, packed_args.data(), sizeof args);
  const LaunchConfig config{ScalarType(type), thread_count};
  nb::gil_scoped_release release;
#ifdef __x86_64__
  if (instruction_set == 2) return avx512::run(args, config);
  if (instruction_set == 1) return avx2::run(args, config);
#endif
  portable::run(args, config);
}

// The scratch bytes per thread, and the total number of words in the long rows' bitmaps.
std::array<i64, 2> get_spspmm_scratch_sizes(i64 column_count, i64 nnz, i64 scalar_bytes) {
  const ScratchLayout layout = ScratchLayout::create(column_count, scalar_bytes);
  return {layout.bytes, layout.get_bitmap_offset(nnz)};
}

}  // namespace

NB_MODULE(_cpu, module) {
  module.attr("source_digest") = SOURCE_DIGEST;
  module.def("get_instruction_sets", get_instruction_sets);
  module.def("release_threads", [] { omp_pause_resource_all(omp_pause_soft); });
  module.def("indices", launch<IndicesArgs>);
  module.def("dropout", launch<DropoutArgs>);
  module.def("gather_columns", launch<GatherColumnsArgs>);
  module.def("plan", launch<PlanArgs>);
  module.def("sample", launch<SampleArgs>);
  module.def("scatter", launch<ScatterArgs>);
  module.def("sort", launch<SortArgs>);
  module.def("expand_rows", launch<ExpandRowsArgs>);
  module.def("transpose", launch<TransposeArgs>);
  module.def("spmm", launch<SpmmArgs>);
  module.def("sddmm", launch<SddmmArgs>);
  module.def("attention", launch<AttentionArgs>);
  module.def("get_spspmm_scratch_sizes", get_spspmm_scratch_sizes);
  module.def("spspmm_count", launch<CountArgs>);
  module.def("spspmm_fill", launch<FillArgs>);
  module.def("masked_spspmm", launch<MaskedArgs>);
}
