from advmimo_cli.options import Json
from advmimo_cli.output import print_json


def info(json: Json = False) -> None:
    """Show the versions, and which backends there are and why."""
    from advmimo.experiments.results import as_results, environment
    from advmimo.runtime.cache import cache_folder

    facts = environment()
    if json:
        rows = [{"backend": name, **status} for name, status in facts["backends"].items()]
        print_json(as_results({}, rows))
        return
    print(f"advmimo {facts['advmimo']}, Python {facts['python']}, {facts['platform']}")
    print(f"Cache: {cache_folder()}\n\nBackends:")
    for name, status in facts["backends"].items():
        print(f"  {name:<6}{'yes' if status['available'] else 'no':<5}{status['detail']}")
