# `deltarule_settings` carries what every source of the library is compiled with.
# DELTARULE_RUNTIME_LIBRARIES lists what a program that links the static library needs too.

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

add_library(deltarule_settings INTERFACE)
target_compile_features(deltarule_settings INTERFACE cxx_std_20)
target_include_directories(deltarule_settings INTERFACE ${PROJECT_SOURCE_DIR}/include
                                                        ${PROJECT_SOURCE_DIR}/src)
target_compile_options(deltarule_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wshadow;$<$<BOOL:${DELTARULE_WERROR}>:-Werror>>")

# Named so that a project with no C++ of its own can link the static library.
set(DELTARULE_RUNTIME_LIBRARIES ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER DELTARULE_RUNTIME_LIBRARIES INCLUDE REGEX "^(stdc\\+\\+|c\\+\\+|m)$")
list(APPEND DELTARULE_RUNTIME_LIBRARIES pthread)

if(DELTARULE_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(DELTARULE_OPENMP AND OpenMP_CXX_FOUND)
  target_compile_options(deltarule_settings INTERFACE
                         "$<$<COMPILE_LANGUAGE:CXX>:SHELL:${OpenMP_CXX_FLAGS}>")
  list(APPEND DELTARULE_RUNTIME_LIBRARIES "$<BUILD_INTERFACE:${OpenMP_CXX_LIBRARIES}>"
                                          "$<INSTALL_INTERFACE:${OpenMP_CXX_LIB_NAMES}>")
else()
  target_compile_options(deltarule_settings INTERFACE
                         $<$<COMPILE_LANGUAGE:CXX>:-Wno-unknown-pragmas>)
endif()

if(DELTARULE_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:C,CXX>:-fsanitize=${DELTARULE_SANITIZE};-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=${DELTARULE_SANITIZE})
endif()
