# libggml-deltarule.so, a loadable back end. ggml's back-end ABI changes from release to release, so
# it is built against the user's own tree and libraries.
set(DELTARULE_GGML_SOURCE "" CACHE PATH "ggml's source tree, such as llama.cpp/ggml")
set(DELTARULE_GGML_LIBRARIES "" CACHE PATH "The folder of its libggml.so, such as llama.cpp/build/bin")

if(NOT EXISTS "${DELTARULE_GGML_SOURCE}/src/ggml-backend-impl.h")
  message(FATAL_ERROR "DELTARULE_GGML_SOURCE: expected ggml's source tree, got '${DELTARULE_GGML_SOURCE}'")
endif()
if(NOT DELTARULE_OPENMP OR NOT OpenMP_CXX_FOUND)
  message(FATAL_ERROR "The ggml back end needs OpenMP, through which it shares ggml's threads")
endif()

file(STRINGS ${DELTARULE_GGML_SOURCE}/CMakeLists.txt version_lines
     REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts "." ggml_version)
# With an older one, llama.cpp stops using the op altogether once it leaves the CPU device.
if(NOT ggml_version VERSION_GREATER_EQUAL 0.25.3 OR ggml_version VERSION_GREATER_EQUAL 1.1)
  message(FATAL_ERROR "DELTARULE_GGML_SOURCE: expected ggml 0.25.3 to 1.0.x, got '${ggml_version}'")
endif()

# Finds one of the user's libraries, as the target ggml::NAME.
function(deltarule_import_ggml name)
  find_library(location ${name} PATHS ${DELTARULE_GGML_LIBRARIES} NO_DEFAULT_PATH NO_CACHE)
  if(NOT location OR location MATCHES "\\.a$")
    message(FATAL_ERROR "DELTARULE_GGML_LIBRARIES: no shared lib${name} in '${DELTARULE_GGML_LIBRARIES}'")
  endif()
  add_library(ggml::${name} SHARED IMPORTED)
  set_target_properties(ggml::${name} PROPERTIES IMPORTED_LOCATION ${location}
                        INTERFACE_INCLUDE_DIRECTORIES ${DELTARULE_GGML_SOURCE}/include)
endfunction()
deltarule_import_ggml(ggml-base)
deltarule_import_ggml(ggml)

add_library(ggml-deltarule MODULE backend.cpp operation.cpp)
target_include_directories(ggml-deltarule SYSTEM PRIVATE ${DELTARULE_GGML_SOURCE}/src)
target_link_libraries(ggml-deltarule PRIVATE deltarule::static deltarule_adapter_settings
                                             ggml::ggml ggml::ggml-base)
target_compile_definitions(ggml-deltarule PRIVATE DELTARULE_GGML_VERSION="${ggml_version}")
target_link_options(ggml-deltarule PRIVATE LINKER:--exclude-libs,ALL)

if(DELTARULE_BUILD_TESTS)
  add_subdirectory(test)
endif()
