# Judging goes before timing: each timer has to wait for all other work on the GPU to pause, and judging pauses seldom.


rule write:
    """Snapshot the file; check that it parses and defines solve."""
    input:
        spec=mill.spec_record,
    output:
        record=mill.version_file("write"),
    log:
        mill.log(mill.version_file("write")),
    priority: 1
    container:
        mill.image
    params:
        command=mill.command,
    shell:
        "{params.command} write --op {wildcards.op} --output {output.record:q} --log {log:q}"


rule run:
    """Compile and launch it once, on a small case."""
    input:
        spec=mill.spec_record,
        after=rules.write.output.record,
    output:
        record=mill.version_file("run"),
    log:
        mill.log(mill.version_file("run")),
    priority: 1
    container:
        mill.image
    resources:
        gpu_jobs=1,
    params:
        command=mill.command,
    shell:
        "{params.command} run --op {wildcards.op} --spec {input.spec:q} --after {input.after:q} "
        "--output {output.record:q} --log {log:q}"


rule validate:
    """Judge it on generated cases and on every workload."""
    input:
        spec=mill.spec_record,
        after=rules.run.output.record,
    output:
        record=mill.version_file("validate"),
    log:
        mill.log(mill.version_file("validate")),
    priority: 1
    container:
        mill.image
    resources:
        gpu_jobs=1,
    params:
        command=mill.command,
    shell:
        "{params.command} validate --op {wildcards.op} --spec {input.spec:q} --after {input.after:q} "
        "--output {output.record:q} --log {log:q}"


rule tune:
    """Find the best of its CONFIGS for each workload."""
    input:
        spec=mill.spec_record,
        after=rules.validate.output.record,
    output:
        record=mill.version_file("tune"),
    log:
        mill.log(mill.version_file("tune")),
    priority: 1  # it validates the winners, which takes minutes among timers
    container:
        mill.image
    resources:
        gpu_jobs=2,  # it has a process for each finalist
    params:
        command=mill.command,
    shell:
        "{params.command} tune --op {wildcards.op} --spec {input.spec:q} --after {input.after:q} "
        "--output {output.record:q} --log {log:q}"


rule benchmark:
    """Time it on every workload."""
    input:
        spec=mill.spec_record,
        after=rules.validate.output.record,
        tuned=mill.tune_record,
    output:
        record=mill.version_file("benchmark"),
    log:
        mill.log(mill.version_file("benchmark")),
    container:
        mill.image
    resources:
        gpu_jobs=1,
    params:
        command=mill.command,
    shell:
        "{params.command} benchmark --op {wildcards.op} --spec {input.spec:q} --after {input.after:q} {input.tuned:q} "
        "--output {output.record:q} --log {log:q}"


rule targets:
    """On request, compile it for other GPUs."""
    input:
        spec=mill.spec_record,
        after=rules.write.output.record,
    output:
        record=mill.version_file("targets"),
    log:
        mill.log(mill.version_file("targets")),
    container:
        mill.image
    params:
        command=mill.command,
    shell:
        "{params.command} targets --op {wildcards.op} --spec {input.spec:q} --after {input.after:q} "
        "--output {output.record:q} --log {log:q}"
