# What a program sees of Kiln, whether by find_package or FetchContent, and what is installed.
include(CMakePackageConfigHelpers)
include(${CMAKE_CURRENT_LIST_DIR}/KilnAddKernels.cmake)

foreach(pair kiln-runtime:runtime kiln-sim:sim kiln:kiln kiln-kernels:kernels kiln-command:command)
  string(REPLACE ":" ";" pair ${pair})
  list(POP_FRONT pair target public_name)
  if(NOT TARGET ${target})
    continue()
  endif()
  if(public_name STREQUAL "command")
    add_executable(Kiln::${public_name} ALIAS ${target})
    file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  else()
    add_library(Kiln::${public_name} ALIAS ${target})
    set(to_libraries .)
  endif()
  # A path to be rewritten at installation is padded with empty entries: the working directory.
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${public_name}
    INSTALL_RPATH "$ORIGIN/${to_libraries};$ORIGIN/../lib" BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS ${target} EXPORT KilnTargets COMPONENT kiln
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endforeach()

set(headers runtime/*.h runtime/sim/simulator.h)
if(TARGET kiln)
  list(APPEND headers dsl/*.h dsl/core/*.h kernels/*.h compiler/layout/*.h compiler/targets/*.h)
  install(FILES ${KILN_INCLUDE_DIR}/kiln/kiln.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/kiln
    COMPONENT kiln)
endif()
file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${headers})
foreach(header IN LISTS headers)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/kiln/${folder} COMPONENT kiln)
endforeach()

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Kiln)
write_basic_package_version_file(KilnConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT KilnTargets NAMESPACE Kiln:: DESTINATION ${config_folder} COMPONENT kiln)
install(FILES cmake/KilnConfig.cmake cmake/KilnAddKernels.cmake
              ${PROJECT_BINARY_DIR}/KilnConfigVersion.cmake
  DESTINATION ${config_folder} COMPONENT kiln)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME kiln-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_STRIP_FILES ON)
  include(CPack)
endif()
