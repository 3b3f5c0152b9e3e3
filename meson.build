project(
  'ggufsmith',
  meson_version: '>=1.3',
  default_options: ['buildtype=release', 'c_std=gnu11', 'warning_level=2'],
)

if host_machine.system() == 'windows'
  error('ggufsmith needs Linux or macOS; on Windows, install it inside WSL')
endif
cure = '`apt install gcc python3-dev`, `dnf install gcc python3-devel` or `xcode-select --install`'
if not add_languages('c', native: false, required: false)
  error('ggufsmith needs a C compiler to build its kernels; get one with ' + cure)
endif
add_languages('cython', native: false)

py = import('python').find_installation(pure: false)
if not meson.get_compiler('c').has_header('Python.h', dependencies: py.dependency(required: false))
  error('ggufsmith needs Python\'s headers to build its kernels; get them with ' + cure)
endif

install_subdir(
  'src/ggufsmith',
  install_dir: py.get_install_dir(),
  exclude_directories: ['native'],
)
subdir('src/ggufsmith/native')
