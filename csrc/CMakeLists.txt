# The CPU kernels, compiled once for each instruction set. They include no Python header. scikit-build-core clears only
# the top-level CMakeFiles when the environment changes, so builds for other Python versions reuse these objects.

# Narrowest first: the linker keeps the first copy of a standard-library template that several sets share.
set(instruction_sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND instruction_sets avx2 avx512)
endif()
set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)

file(GLOB kernel_sources CONFIGURE_DEPENDS cpu/*.cpp)
list(FILTER kernel_sources EXCLUDE REGEX "module\\.cpp$")
foreach(name IN LISTS instruction_sets)
  add_library(${name} OBJECT ${kernel_sources})
  target_compile_definitions(${name} PRIVATE INSTRUCTION_SET=${name})
  # Multiply-adds are fused only where the source says so, which keeps all instruction sets bitwise identical.
  target_compile_options(${name} PRIVATE ${optimization} -Wall -fwrapv -ffp-contract=off ${${name}_flags})
  target_link_libraries(_cpu PRIVATE ${name})
endforeach()
