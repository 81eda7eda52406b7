"""Takes a graph through all stages of the compiler. Every entry point uses this.

    capture → simplify → partition → optimize → verify → emit a rank → fit in memory → compile

``plan`` runs the stages up to a rank's lowered graph, and ``compile`` hands that to a target.
``partitioned`` has the data that passes between them, and ``passes`` lists the passes of each
stage. Nothing here needs a process group. May import ``targets`` and the layers below it.
"""
