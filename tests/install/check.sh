#!/usr/bin/env bash
# Installs the last commit as users do, outside the checkout, and runs what needs the package's data.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"$PYTHON" -m venv venv
export PATH="$scratch/venv/bin:$PATH" TORCHINDUCTOR_CACHE_DIR="$scratch/kernels"
git clone -q "$checkout" clone
pip wheel -q --no-deps ./clone
# The README's example, which finds a small model in a folder of that name before it tries the Hub.
awk '/^```$/ && inside { exit } inside; /^```python$/ { inside = 1 }' clone/README.md >example.py
echo 'assert image.isfinite().all() and "site-packages" in fxvae.__file__' >>example.py
rm -rf clone

for source in "$scratch"/fxvae-*.whl "git+file://$checkout"; do
	pip install -q "$TORCH" "$source"
	python -c 'import diffusers; diffusers.AutoencoderKL().save_pretrained("stabilityai/sd-vae-ft-mse")'
	timeout 900 python example.py
	timeout 900 fxvae decode --model sd --size 64x64 --ranks 2 --check -o picture.png
	timeout 900 fxvae export --model sd --size 64x64 --ranks 2 -o artifact
	timeout 900 fxvae decode --model artifact --check -o exported.png
	timeout 900 fxvae diff --model sd --size 64x64 --html page.html >/dev/null
	grep -q 'id="data-compiled"' page.html
	pip uninstall -q -y fxvae
	rm -r picture.png artifact exported.png page.html kernels
done
echo "The wheel and the git URL both work."
