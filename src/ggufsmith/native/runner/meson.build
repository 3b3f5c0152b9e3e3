runner_isas = {'scalar': ['isa/scalar.c', []]}
if host_machine.cpu_family() == 'x86_64'
  avx2_flags = ['-mavx2', '-mfma', '-mf16c']
  avx512_flags = avx2_flags + ['-mavx512f', '-mavx512bw', '-mavx512vl', '-mavx512vnni']
  runner_isas += {'avx2': ['isa/avx2.c', avx2_flags], 'avx512': ['isa/avx512.c', avx512_flags]}
elif host_machine.cpu_family() == 'aarch64'
  runner_isas += {
    'neon': ['isa/neon.c', []],
    'neon_dotprod': ['isa/neon.c', ['-march=armv8.2-a+dotprod', '-DWITH_DOTPROD']],
  }
endif

runner_libraries = []
foreach isa, build : runner_isas
  runner_libraries += static_library(
    'runner_' + isa,
    build[0],
    # Only the multiply-adds that the source spells out are fused, so every tile rounds alike.
    c_args: build[1] + ['-ffp-contract=off', '-Wno-unused-parameter'],
    override_options: ['optimization=2'],
    gnu_symbol_visibility: 'hidden',
  )
endforeach

py.extension_module(
  'binding',
  ['binding.pyx', 'pool.c', 'program.c'],
  link_with: runner_libraries,
  dependencies: [dependency('threads'), meson.get_compiler('c').find_library('m', required: false)],
  override_options: ['optimization=1'],
  subdir: 'ggufsmith/native/runner',
  install: true,
)
py.install_sources('__init__.py', 'binding.pyi', subdir: 'ggufsmith/native/runner')
