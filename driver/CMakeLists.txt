find_library(JANSSON jansson REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/main\\.c$")
add_library(tdsl_driver STATIC ${sources})
target_link_libraries(tdsl_driver PUBLIC tdsl_frontend tdsl_passes tdsl_llvm tdsl_cuda tdsl ${JANSSON})
target_compile_definitions(tdsl_driver PRIVATE TDSL_VERSION="${PROJECT_VERSION}")
set_source_files_properties(runtime_path.c PROPERTIES
  COMPILE_DEFINITIONS TDSL_LIBDIR_FROM_BINDIR="${libdir_from_bindir}")

add_executable(tdslc main.c)
set_target_properties(tdslc PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH_USE_LINK_PATH ON)
target_link_libraries(tdslc PRIVATE tdsl_driver $<IF:$<BOOL:${TDSL_STATIC_LLVM}>,llvm_static,llvm_shared>)
# LLVM's tables hold so many pointers that moving them would take longer than compiling a small function.
target_link_options(tdslc PRIVATE -no-pie LINKER:--gc-sections)
