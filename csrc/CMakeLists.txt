# The core, with no Python in it. The extension and the native test program both link it.

option(STOKER_WERROR "Treat warnings as errors" OFF)
option(STOKER_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(STOKER_SANITIZE_THREADS "Build with ThreadSanitizer" OFF)
option(STOKER_FUZZ "With STOKER_SANITIZE and clang: report coverage to libFuzzer" OFF)
option(STOKER_EMULATE_AVX512 "Run the AVX-512 kernels through SIMDe, for tests" OFF)

add_library(stoker_core STATIC
  base/distributions.cpp
  base/inflater.cpp
  boxes/matcher.cpp
  cache/cache_store.cpp
  cache/checksums.cpp
  cache/disk_store.cpp
  cache/index_store.cpp
  cache/memory_store.cpp
  codecs/table.cpp
  engine/batch.cpp
  engine/cache_client.cpp
  engine/fields.cpp
  engine/mapped_pixels.cpp
  engine/read_ahead.cpp
  engine/reader.cpp
  engine/renderer.cpp
  engine/work_queue.cpp
  engine/worker.cpp
  jpeg/bands.cpp
  jpeg/file_bands.cpp
  jpeg/header.cpp
  jpeg/huffman_tables.cpp
  jpeg/metadata.cpp
  jpeg/packed.cpp
  jpeg/scan_data.cpp
  jpeg/seek_index.cpp
  jpeg/walk.cpp
  jpeg/window_reader.cpp
  masks/labels.cpp
  masks/mask.cpp
  masks/pixel_map.cpp
  masks/shapes.cpp
  ops/table.cpp
  pixels/output.cpp
  pixels/patch.cpp
  pixels/resizer.cpp
  pixels/warper.cpp
  plan/mixing.cpp
  plan/pipeline.cpp
  plan/step_builder.cpp
  png/chunks.cpp
  png/scanlines.cpp
  png/unfilter.cpp
  simd/avx2.cpp
  simd/avx512.cpp
  simd/kernels.cpp
  simd/neon.cpp
  simd/plain.cpp
)
find_package(Threads REQUIRED)
target_link_libraries(stoker_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(stoker_core PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_features(stoker_core PUBLIC cxx_std_20)
set_target_properties(stoker_core PROPERTIES
  POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden
  UNITY_BUILD ON  # Most of the time to compile a file goes to the standard headers.
  UNITY_BUILD_BATCH_SIZE 20
)
set_source_files_properties(
  ops/table.cpp simd/avx2.cpp simd/avx512.cpp simd/neon.cpp simd/plain.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
)
target_compile_options(stoker_core PUBLIC
  -Wall -Wextra
  -ffp-contract=off  # A fused multiply-add rounds differently from Pillow.
  -fno-trapping-math -fno-math-errno  # Let loops with conditions and square roots vectorise.
)
# gcc may move the Huffman decoder's state into vector registers, which is much slower. The plain
# kernels gain far more from that pass than they lose.
set_source_files_properties(simd/avx2.cpp simd/avx512.cpp simd/neon.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-tree-slp-vectorize>
)

if(STOKER_WERROR)
  target_compile_options(stoker_core PUBLIC -Werror)
endif()
if(STOKER_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(stoker_core PUBLIC ${sanitizers} -fno-omit-frame-pointer)
  target_compile_definitions(stoker_core PUBLIC _GLIBCXX_ASSERTIONS)
  target_link_options(stoker_core PUBLIC ${sanitizers})
endif()
if(STOKER_SANITIZE_THREADS)
  target_compile_options(stoker_core PUBLIC -fsanitize=thread)
  target_link_options(stoker_core PUBLIC -fsanitize=thread)
endif()
if(STOKER_FUZZ)
  target_compile_definitions(stoker_core PRIVATE STOKER_FUZZ)
  # The runtime that atheris brings lacks the checks of C++ types.
  target_compile_options(stoker_core PUBLIC -fsanitize=fuzzer-no-link -fno-sanitize=vptr,function)
  # Reporting each comparison would take most of the kernels' time, and they hold no magic numbers.
  set_property(SOURCE simd/avx2.cpp simd/avx512.cpp simd/neon.cpp simd/plain.cpp APPEND PROPERTY
    COMPILE_OPTIONS -fno-sanitize-coverage=trace-cmp
  )
endif()
if(STOKER_EMULATE_AVX512)
  target_compile_definitions(stoker_core PRIVATE STOKER_EMULATE_AVX512)
  target_compile_options(stoker_core PRIVATE -Wno-psabi)
  # SIMDe's loops take six times as long to compile at -O3, and nothing is timed through them.
  set_property(SOURCE simd/avx512.cpp APPEND PROPERTY COMPILE_OPTIONS -O1)
endif()
