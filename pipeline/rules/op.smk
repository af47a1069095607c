rule spec:
    """Snapshot the spec and the reference, and try the reference."""
    input:
        environment=rules.environment.output.record,
    output:
        record=mill.op_file("spec"),
    log:
        mill.log(mill.op_file("spec")),
    priority: 2
    container:
        mill.image
    resources:
        gpu_jobs=1,
    params:
        command=mill.command,
    shell:
        "{params.command} spec --op {wildcards.op} --output {output.record:q} --log {log:q}"


rule baselines:
    """Time eager torch, torch.compile and the spec's own baselines."""
    input:
        spec=mill.spec_record,
    output:
        record=mill.op_file("baselines"),
    log:
        mill.log(mill.op_file("baselines")),
    priority: 2  # torch.compile keeps timers waiting, so it is best over before the versions' turn
    container:
        mill.image
    resources:
        gpu_jobs=2,  # it has a process for each contender
    params:
        command=mill.command,
    shell:
        "{params.command} baselines --op {wildcards.op} --spec {input.spec:q} --output {output.record:q} --log {log:q}"


rule select:
    """Time the leaders head to head and name the best."""
    input:
        spec=mill.spec_record,
        baselines=mill.baselines_record,
        after=mill.benchmark_records,
    output:
        record=mill.op_file("select"),
    log:
        mill.log(mill.op_file("select")),
    container:
        mill.image
    resources:
        gpu_jobs=2,  # it has a process for each contender
    params:
        command=mill.command,
    shell:
        "{params.command} select --op {wildcards.op} --spec {input.spec:q} --after {input.baselines:q} {input.after:q} "
        "--output {output.record:q} --log {log:q}"


rule compare:
    """At night, hold the op against its history, and time again what seems to have moved."""
    input:
        spec=mill.spec_record,
        select=mill.select_record,
        baselines=mill.baselines_record,
        benchmarks=mill.benchmark_records,
    output:
        record=mill.op_file("compare"),
    log:
        mill.log(mill.op_file("compare")),
    container:
        mill.image
    resources:
        gpu_jobs=1,
    params:
        command=mill.command,
    shell:
        "{params.command} compare --op {wildcards.op} --spec {input.spec:q} "
        "--after {input.select:q} {input.baselines:q} {input.benchmarks:q} --output {output.record:q} --log {log:q}"
