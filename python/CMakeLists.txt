find_package(Python3 3.10 COMPONENTS Interpreter QUIET)
if(Python3_FOUND AND NOT Python_EXECUTABLE)
  set(Python_EXECUTABLE ${Python3_EXECUTABLE})
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(kiln-python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN kiln
  bindings/arguments.cpp bindings/measuring.cpp bindings/module.cpp bindings/pytorch.cpp
  bindings/xla.cpp)
target_link_libraries(kiln-python PRIVATE kiln-runtime kiln-sim runtime-dependencies)
if(TARGET kiln-kernels)
  target_link_libraries(kiln-python PRIVATE kiln kiln-kernels)
  target_compile_definitions(kiln-python PRIVATE KILN_HAS_COMPILER)
endif()

# With build/python on PYTHONPATH, the package works from the build tree.
set(package ${CMAKE_CURRENT_BINARY_DIR}/kiln)
set_target_properties(kiln-python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package}
  INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})
file(MAKE_DIRECTORY ${package})
file(GLOB files CONFIGURE_DEPENDS kiln/*.py kiln/*.pyi kiln/*.cpp kiln/py.typed)
foreach(file IN LISTS files)
  cmake_path(GET file FILENAME name)
  file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
endforeach()

# A wheel is an installation whose prefix is the package's folder, with this component too.
install(TARGETS kiln-python DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${files} DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
