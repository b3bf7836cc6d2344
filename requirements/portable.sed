# Turns `pip freeze` into pins that install on other machines too.
1i\
# Written by `make pins`: the packages of every extra, and what the tests and benchmarks need.
s/\+cpu$//
s/^tensorflow(_cpu)?==(.*)/tensorflow-cpu==\2; platform_machine == "x86_64"\
tensorflow==\2; platform_machine != "x86_64"/
/^(nvidia-|cuda-|triton==|uv==|py-spy==)/d
