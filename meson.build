project(
  'ggufsmith',
  'c', 'cython',
  meson_version: '>=1.3',
  default_options: ['buildtype=release', 'c_std=gnu11', 'warning_level=2'],
)

py = import('python').find_installation(pure: false)

install_subdir(
  'src/ggufsmith',
  install_dir: py.get_install_dir(),
  exclude_directories: ['native'],
)
subdir('src/ggufsmith/native')
