cmake_minimum_required(VERSION 3.20)
project(gnnsparse LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

option(GNNSPARSE_SANITIZE "Build with AddressSanitizer and UBSan, as scripts/sanitize does" OFF)
set(optimization -O2)
if(GNNSPARSE_SANITIZE)
  set(optimization -O1 -g1)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
  set(keep_symbols NOSTRIP)
endif()

include_directories(csrc)
link_libraries(OpenMP::OpenMP_CXX)
nanobind_add_module(_cpu NB_STATIC ${keep_symbols} csrc/cpu/module.cpp)

# gnnsparse/kernels/extension.py computes the same digest, to detect an extension that is older than its checkout.
file(GLOB digest_sources CONFIGURE_DEPENDS csrc/common/*.h csrc/cpu/*.h csrc/cpu/*.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${digest_sources})
foreach(path IN LISTS digest_sources)
  file(SHA256 ${path} digest)
  list(APPEND digests ${digest})
endforeach()
list(SORT digests)
string(SHA256 digest "${digests}")
target_compile_definitions(_cpu PRIVATE SOURCE_DIGEST="${digest}")

add_subdirectory(csrc)

install(TARGETS _cpu LIBRARY DESTINATION gnnsparse/kernels)
install(FILES train.py DESTINATION gnnsparse)
install(DIRECTORY csrc/common csrc/cuda DESTINATION gnnsparse/csrc)
