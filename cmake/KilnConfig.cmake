include(${CMAKE_CURRENT_LIST_DIR}/KilnTargets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/KilnAddKernels.cmake)

# A component is a target's name: runtime, sim, kiln, kernels or command.
foreach(component IN LISTS Kiln_FIND_COMPONENTS)
  if(TARGET Kiln::${component})
    set(Kiln_${component}_FOUND TRUE)
    continue()
  endif()
  set(Kiln_${component}_FOUND FALSE)
  if(Kiln_FIND_REQUIRED_${component})
    set(Kiln_FOUND FALSE)
    set(Kiln_NOT_FOUND_MESSAGE "This Kiln has no component '${component}'. A whole one has runtime, \
sim, kiln, kernels and command.")
  endif()
endforeach()
