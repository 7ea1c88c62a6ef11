# A toolchain for binaries that run wherever manylinux_2_28 wheels do. `tools/dev wheel` uses it.
include(${CMAKE_CURRENT_LIST_DIR}/../third_party/packages.cmake)
foreach(name sysroot linux_headers libstdcxx old_libstdcxx)
  kiln_package(${name})
endforeach()

set(CMAKE_C_COMPILER clang-22)
set(CMAKE_CXX_COMPILER clang++-22)
set(triple x86_64-conda-linux-gnu)
set(CMAKE_SYSROOT_COMPILE ${KILN_SYSROOT_ROOT}/${triple}/sysroot)
set(CMAKE_SYSROOT_LINK ${CMAKE_SYSROOT_COMPILE})
set(cxx ${KILN_LIBSTDCXX_ROOT}/${triple}/include/c++/12.3.0)
set(CMAKE_C_FLAGS_INIT "-isystem ${KILN_LINUX_HEADERS_ROOT}/${triple}/sysroot/usr/include")
set(CMAKE_CXX_FLAGS_INIT
  "-nostdinc++ -isystem ${cxx} -isystem ${cxx}/${triple} ${CMAKE_C_FLAGS_INIT}")

# The start-up files and the unwinder's stub are the machine's own.
execute_process(COMMAND clang-22 -print-libgcc-file-name OUTPUT_VARIABLE libgcc)
cmake_path(GET libgcc PARENT_PATH gcc)
execute_process(COMMAND clang-22 -print-file-name=libgcc_s.so.1 OUTPUT_VARIABLE unwinder
  OUTPUT_STRIP_TRAILING_WHITESPACE)
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-fuse-ld=lld -nostdlib++ -static-libgcc -B${gcc} -L${gcc} \
    -Wl,--exclude-libs=ALL,--allow-shlib-undefined")
endforeach()
# What such a system's C++ library has comes from there, so that exceptions and streams are shared
# with the process. Only newer functions are copied in, as Red Hat's toolsets do.
set(CMAKE_CXX_STANDARD_LIBRARIES_INIT "${KILN_OLD_LIBSTDCXX_ROOT}/lib/libstdc++.so.6 \
  ${KILN_LIBSTDCXX_ROOT}/lib/gcc/${triple}/12.3.0/libstdc++.a ${unwinder} -pthread")
