# What `cmake --install` and `cpack` deliver. Every path in it is relative, so an install can be moved.
include(CMakePackageConfigHelpers)

install(TARGETS tdsl EXPORT tdsl-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES runtime/tdsl.h TYPE INCLUDE)
install(DIRECTORY ${PROJECT_BINARY_DIR}/tdsl-runtimes TYPE LIB OPTIONAL) # those that `make runtime-TRIPLE` built
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR} RENAME copyright)
if(TARGET tdslc)
  install(TARGETS tdslc EXPORT tdsl-targets)
  install(DIRECTORY docs/ DESTINATION ${CMAKE_INSTALL_DOCDIR} PATTERN *.1 EXCLUDE)
  install(FILES cmake/NOTICE DESTINATION ${CMAKE_INSTALL_DOCDIR})
  install(FILES docs/tdslc.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
endif()

write_basic_package_version_file(tdsl-config-version.cmake COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)
install(EXPORT tdsl-targets NAMESPACE tdsl:: DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/tdsl)
install(FILES cmake/tdsl-config.cmake cmake/tdsl-add-library.cmake ${PROJECT_BINARY_DIR}/tdsl-config-version.cmake
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/tdsl)

if(WIN32)
  set(pc_libraries -lsynchronization)
else()
  set(pc_libraries "-lm -ldl -pthread")
endif()
function(write_pkg_config file pc_prefix pc_bindir pc_libdir pc_includedir)
  configure_file(cmake/tdsl.pc.in ${file} @ONLY)
endfunction()

cmake_path(RELATIVE_PATH CMAKE_INSTALL_PREFIX BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
  OUTPUT_VARIABLE relative_prefix)
foreach(directory BINDIR LIBDIR INCLUDEDIR)
  cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_${directory} BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX}
    OUTPUT_VARIABLE relative_${directory})
endforeach()

# pkg-config prefers the second, which describes the build directory.
write_pkg_config(tdsl.pc "\${pcfiledir}/${relative_prefix}" "\${prefix}/${relative_BINDIR}"
  "\${prefix}/${relative_LIBDIR}" "\${prefix}/${relative_INCLUDEDIR}")
write_pkg_config(tdsl-uninstalled.pc [[${pcfiledir}]] [[${prefix}]] [[${prefix}]] [[${prefix}/include]])
install(FILES ${PROJECT_BINARY_DIR}/tdsl.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

tdsl_detect_processor(processor)
set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_CONTACT "The tdsl authors")
set(CPACK_PACKAGE_VENDOR "The tdsl authors")
set(CPACK_PACKAGE_DESCRIPTION "tdslc compiles PyTorch-style functions to object files with C headers.")
set(CPACK_PACKAGE_FILE_NAME tdsl-${PROJECT_VERSION}-linux-${processor})
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "gcc | c-compiler, libc6-dev")
include(CPack)
