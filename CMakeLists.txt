# Builds the C++ tests, which need no torch. With -DTRAINER_RANK_EXTENSION=ON it also builds the
# extension, from the list that setup.py uses, for debuggers and compile_commands.json.
cmake_minimum_required(VERSION 3.25)
project(trainer_rank LANGUAGES CXX)

option(TRAINER_RANK_EXTENSION "Build the extension for the torch of Python_EXECUTABLE" OFF)
set(TRAINER_RANK_SANITIZERS "address,undefined" CACHE STRING "-fsanitize= for the tests, or empty")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
enable_testing()

function(add_native_test name source)
  add_executable(${name} tests/cpp/${name}.cpp csrc/${source})
  target_include_directories(${name} PRIVATE csrc)
  target_compile_options(${name} PRIVATE -O2 -g -Wall -Wextra -Werror -fopenmp-simd
                                         -fno-trapping-math)
  target_link_libraries(${name} PRIVATE Threads::Threads)
  if(TRAINER_RANK_SANITIZERS)
    target_compile_options(${name} PRIVATE -fsanitize=${TRAINER_RANK_SANITIZERS}
                                           -fno-sanitize-recover=all)
    target_link_options(${name} PRIVATE -fsanitize=${TRAINER_RANK_SANITIZERS})
  endif()
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 120)
endfunction()

add_native_test(test_ledger memory/ledger.cpp)
add_native_test(test_cpu_rows head/cpu_rows.cpp)
add_native_test(test_cpu_matmul head/cpu_matmul.cpp)
target_sources(test_cpu_matmul PRIVATE csrc/head/cpu_rows.cpp)

# The CUDA kernels' own source, as C++, against a CUDA made of threads.
add_native_test(test_cuda_kernels head/cuda_kernels.cu)
set_source_files_properties(csrc/head/cuda_kernels.cu PROPERTIES LANGUAGE CXX)
target_include_directories(test_cuda_kernels PRIVATE tests/cpp/host_cuda)
target_compile_options(test_cuda_kernels PRIVATE -O1 -Wno-unknown-pragmas -ffp-contract=off
                                                 -fno-strict-aliasing)

if(TRAINER_RANK_EXTENSION)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  set(recipe ${PROJECT_SOURCE_DIR}/trainer_rank/native/recipe.py)
  execute_process(COMMAND ${Python_EXECUTABLE} ${recipe}
                  OUTPUT_VARIABLE settings COMMAND_ERROR_IS_FATAL ANY)
  cmake_language(EVAL CODE "${settings}")
  # The module's name holds a digest of its sources.
  file(GLOB_RECURSE digested csrc/*)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${recipe} ${digested})

  Python_add_library(extension MODULE WITH_SOABI ${EXTENSION_SOURCES})
  set_target_properties(extension PROPERTIES OUTPUT_NAME ${EXTENSION_NAME})
  target_include_directories(extension SYSTEM PRIVATE ${EXTENSION_INCLUDE_DIRS})
  target_compile_definitions(extension PRIVATE TORCH_EXTENSION_NAME=${EXTENSION_NAME})
  target_compile_options(extension PRIVATE ${EXTENSION_COMPILE_FLAGS})
  target_link_directories(extension PRIVATE ${EXTENSION_LIBRARY_DIRS})
  target_link_libraries(extension PRIVATE c10 torch_cpu ${EXTENSION_LINK_FLAGS})
endif()
