#!/bin/sh
# Installs Triton's perf_analyzer as FOLDER/bin/perf_analyzer, on x86-64 Linux: install_perf_analyzer.sh PYTHON FOLDER
# Its wheel needs glibc 2.38. On an older system pip would take an empty placeholder instead, so the platform is
# named here, and the program then runs on conda-forge's glibc.
set -eu
mkdir -p "$2/bin"
folder=$(cd "$2" && pwd)
"$1" -m pip install -q --upgrade --no-deps --only-binary :all: --platform manylinux_2_38_x86_64 \
    --target "$folder/wheel" perf-analyzer==2.60.0
program=$folder/wheel/perf_analyzer/bin/perf_analyzer
if "$program" --version >/dev/null 2>&1; then
    ln -sf "$program" "$folder/bin/perf_analyzer"
    exit
fi
micromamba create -q -y -p "$folder/libraries" -c conda-forge sysroot_linux-64=2.39 libstdcxx
glibc=$folder/libraries/x86_64-conda-linux-gnu/sysroot/lib64
cat >"$folder/bin/perf_analyzer" <<END
#!/bin/sh
exec "$glibc/ld-linux-x86-64.so.2" --library-path "$glibc:$folder/libraries/lib:/usr/lib/x86_64-linux-gnu" "$program" "\$@"
END
chmod +x "$folder/bin/perf_analyzer"
