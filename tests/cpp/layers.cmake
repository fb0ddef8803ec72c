# Checks that every include under SOURCES points down: into its own folder, or to a layer below.
cmake_minimum_required(VERSION 3.25)

# Lowest first. Folders joined by `|` stand side by side, and may not include each other.
set(layers
    core
    "plan|cpu"
    reference
    "cuda/ptx|cuda/runtime"
    cuda/tile
    cuda/ops
    cuda
    cuda/screen
    "cuda/layer|cuda/prefill/common"
    "cuda/decode|cuda/prefill/fused_sm90|cuda/prefill/two_pass|cuda/backward"
    cuda/forward
    api)

# Sets `folder` to the deepest listed folder that holds `path`, and `height` to its layer.
function(locate path)
  set(folder "")
  foreach(layer IN LISTS layers)
    if(path MATCHES "^(${layer})/" AND CMAKE_MATCH_1 STRGREATER folder)
      set(folder ${CMAKE_MATCH_1})
      list(FIND layers "${layer}" height)
    endif()
  endforeach()
  if(NOT folder)
    message(FATAL_ERROR "${path} is in no layer")
  endif()
  return(PROPAGATE folder height)
endfunction()

file(GLOB_RECURSE sources RELATIVE ${SOURCES} ${SOURCES}/*.?pp ${SOURCES}/*.cu ${SOURCES}/*.cuh)
if(NOT sources)
  message(FATAL_ERROR "no sources under ${SOURCES}")
endif()
foreach(source IN LISTS sources)
  locate(${source})
  set(own_folder ${folder})
  set(own_height ${height})
  file(STRINGS ${SOURCES}/${source} headers REGEX "^#include \"")
  list(TRANSFORM headers REPLACE "^#include \"([^\"]*)\".*" "\\1")
  list(FILTER headers EXCLUDE REGEX "^deltarule/")
  foreach(header IN LISTS headers)
    locate(${header})
    if(NOT folder STREQUAL own_folder AND NOT height LESS own_height)
      message(SEND_ERROR "${source} includes ${header}, which is not below it")
    endif()
    # A folder named for a chip is above what the chips share.
    if(header MATCHES "^(.*/sm[0-9]+/)")
      if(NOT source MATCHES "^${CMAKE_MATCH_1}")
        message(SEND_ERROR "${source} includes ${header}, which belongs to one chip")
      endif()
    endif()
  endforeach()
endforeach()
