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
    set_target_properties(${target} PROPERTIES SOVERSION ${Kiln_VERSION_MAJOR}.${Kiln_VERSION_MINOR})
  endif()
  # A path to be rewritten at installation is padded with empty entries: the working directory.
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${public_name}
    INSTALL_RPATH "$ORIGIN/${to_libraries};$ORIGIN/../lib" BUILD_WITH_INSTALL_RPATH ON)
  # A wheel cannot hold links, so libkiln.so and its like are a component of their own.
  install(TARGETS ${target} EXPORT KilnTargets RUNTIME COMPONENT kiln
    LIBRARY COMPONENT kiln NAMELINK_COMPONENT links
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
set(built_config ${PROJECT_BINARY_DIR}/lib/cmake/Kiln)
write_basic_package_version_file(${built_config}/KilnConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
install(EXPORT KilnTargets NAMESPACE Kiln:: DESTINATION ${config_folder} COMPONENT kiln)
install(FILES cmake/KilnConfig.cmake cmake/KilnAddKernels.cmake
              ${built_config}/KilnConfigVersion.cmake
  DESTINATION ${config_folder} COMPONENT kiln)
install(FILES docs/licences.md DESTINATION ${CMAKE_INSTALL_DATADIR}/kiln COMPONENT kiln)
# The licences of what is linked in go wherever Kiln does.
get_property(packages GLOBAL PROPERTY KILN_PACKAGES)
foreach(folder IN LISTS packages)
  cmake_path(GET folder FILENAME name)
  install(DIRECTORY ${folder}/info/licenses/ DESTINATION ${CMAKE_INSTALL_DATADIR}/kiln/${name}
    COMPONENT kiln OPTIONAL)
endforeach()

# `find_package` also works on the build tree.
export(EXPORT KilnTargets NAMESPACE Kiln:: FILE ${built_config}/KilnTargets.cmake)
foreach(name KilnConfig KilnAddKernels)
  configure_file(cmake/${name}.cmake ${built_config} COPYONLY)
endforeach()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME kiln-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_STRIP_FILES ON)
  include(CPack)
endif()
