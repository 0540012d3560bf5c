# Writes OUTPUT, a C++ file that holds each of HEADERS as a string, named by its path below ROOT/src or ROOT/include.
set(entries "")
foreach(header IN LISTS HEADERS)
  file(READ ${header} text)
  file(RELATIVE_PATH name ${ROOT} ${header})
  string(REGEX REPLACE "^(src|include)/" "" name ${name})
  string(APPEND entries "    {\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"cuda/runtime/embedded.hpp\"

std::span<const fusium::cuda::Header> fusium::cuda::embedded_headers() {
  static constexpr Header headers[] = {
${entries}  };
  return headers;
}
")
