# NVRTC is loaded when it is needed, so the build needs only the path of that library from the toolkit.
find_library(NVRTC_LIBRARY nvrtc HINTS ${CUDAToolkit_ROOT} ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES lib64 lib)
set(nvrtc_path libnvrtc.so)
if(NVRTC_LIBRARY)
  set(nvrtc_path ${NVRTC_LIBRARY})
else()
  message(STATUS "No CUDA Toolkit was found, so tdslc --device cuda will write only .cu files")
endif()

tdsl_component(tdsl_cuda tdsl_passes pthread ${CMAKE_DL_LIBS})
set(prelude ${CMAKE_CURRENT_SOURCE_DIR}/prelude.cuh)
set(tensor_core ${CMAKE_CURRENT_SOURCE_DIR}/tensor_core.cuh)
set(tma ${CMAKE_CURRENT_SOURCE_DIR}/tma.cuh)
target_compile_definitions(tdsl_cuda PRIVATE TDSL_NVRTC_PATH="${nvrtc_path}" TDSL_PRELUDE_PATH="${prelude}"
  TDSL_TENSOR_CORE_PATH="${tensor_core}" TDSL_TMA_PATH="${tma}")
set_source_files_properties(module.c PROPERTIES OBJECT_DEPENDS "${prelude};${tensor_core};${tma}")
