py.install_sources('__init__.py', subdir: 'ggufsmith/native')
subdir('codec')
subdir('runner')
