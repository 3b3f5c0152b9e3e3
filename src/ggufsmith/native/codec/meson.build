# "scalar" is whatever every processor of the family has: SSE2, or NEON.
codec_isas = {'scalar': []}
if host_machine.cpu_family() == 'x86_64'
  codec_isas += {
    'avx2': ['-mavx2', '-mf16c'],
    'avx512': ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl'],
  }
endif

codec_libraries = []
foreach isa, flags : codec_isas
  codec_libraries += static_library(
    'codec_' + isa,
    'codec.c',
    # A fused multiply-add rounds otherwise, and would change the bytes.
    c_args: flags + ['-DISA=' + isa, '-ffp-contract=off'],
    gnu_symbol_visibility: 'hidden',
  )
endforeach

py.extension_module(
  'blocks',
  ['blocks.pyx', 'dispatch.c'],
  link_with: codec_libraries,
  dependencies: meson.get_compiler('c').find_library('m', required: false),
  override_options: ['optimization=1'],
  subdir: 'ggufsmith/native/codec',
  install: true,
)
py.install_sources('__init__.py', 'blocks.pyi', subdir: 'ggufsmith/native/codec')
