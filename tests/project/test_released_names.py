"""The names that a release documented, with the arguments that it took. Entries are only added."""

import inspect
import pkgutil

import pytest

SHARED = "bounds norm generator backend"
# Each name with its positional parameters, and after a star its keywords.
RELEASED = {
    "advmimo": {
        "Joint": "models",
        "AdvmimoError InputError BackendError Attack Objective Defense Task": "",
    },
    "advmimo.attacks": {
        "fgsm random_sign": f"model x objective * eps {SHARED}",
        "pgd": f"model x objective * eps steps step_size random_start early_stop {SHARED}",
        "mi_fgsm": f"model x objective * eps steps decay step_size early_stop {SHARED}",
        "auto": f"model x objective * eps restarts steps coarse_restarts {SHARED}",
        "min_eps": f"model x objective * eps bisections {SHARED}",
        "universal": f"model x objective * eps fit_on steps {SHARED}",
        "spsa": f"model x objective * eps steps pairs {SHARED}",
        "success_curve": f"model x objective * budgets unit {SHARED}",
        "FGSM RandomSign": f"* eps {SHARED}",
        "PGD": f"* eps steps step_size random_start early_stop {SHARED}",
        "MIFGSM": f"* eps steps decay step_size early_stop {SHARED}",
        "Auto": f"* eps restarts steps coarse_restarts {SHARED}",
        "MinEps": f"* eps bisections restarts steps coarse_restarts {SHARED}",
        "Universal": f"* eps steps {SHARED}",
        "SPSA": f"* eps steps pairs {SHARED}",
        "Result": "x_adv value success broken backend kernel",
        "MinEpsResult.success_rate UniversalResult SPSAResult CurveResult": "",
    },
    "advmimo.objectives": {
        "SumAbove": "threshold outputs",
        "SquaredError": "target threshold",
        "ChoiceCost": "cost threshold",
    },
    "advmimo.certify": {
        "upper_bound": "model x objective * eps bounds time_limit_s",
        "possible_choices": "model x * eps bounds",
    },
    "advmimo.training": {
        "Plan": "* network records recipe loss attacked_loss objective augment views gradient wrap",
        "Recipe": "* steps batch_size optimiser learning_rate",
        "Records": "inputs targets",
        "Step": "number rows generator",
        "train": "plan * seed device state_file progress",
    },
    "advmimo.defenses": {
        "AdversarialTraining": "attacks clean_target",
        "IterativeTraining": "attacks clean_target rounds tolerance",
        "DifferentialPrivacy": "epsilon delta",
        "Denoiser": "network attack hidden_widths",
        "Projection": "count total",
        "BackOff": "factor",
        "OutputDefense.wrap": "self model",
    },
    "advmimo.experiments": {
        "AttackRun": "* task task_settings model model_class eps samples seed device backend "
        "surrogate feasible_for attacks steps step_size early_stop norm",
        "CertifyRun": "* task task_settings model model_class eps samples seed device backend "
        "time_limit_s",
        "TrainingRun": "* samples recipe defenses start_from seed device",
        "run_attacks run_certify": "run * keep_inputs progress",
        "evaluate": "task model attacks * surrogate feasible_for undefended samples seed device "
        "keep_inputs progress",
        "Evaluation.as_json Study": "",
        "Evaluation.save_inputs": "self path",
        "train_model": "task run out * overwrite progress",
        "cached_model": "task run * progress",
        "default_model": "task name * device progress",
        "open_subject": "task settings paths model_class",
        "make_defenses": "task settings trained",
        "plan_for": "task run progress",
        "train_defended": "subject run settings out * fine_tune overwrite progress",
        "audit_training": "task run settings * progress",
        "load_study load_results": "path",
        "parse_study": "text folder",
        "paper_study": "paper * quick deepmimo",
        "run_sweep": "study out * workers cluster device backend progress",
        "reproduce": "paper out * quick deepmimo workers cluster device progress",
    },
    "advmimo.report": {
        "write_report report_file": "results out * overwrite",
        "check_report": "out * overwrite",
        "print_evaluation": "evaluation console",
        "print_sweep": "results console",
        "print_audit": "result",
        "privacy_text": "account",
        "failure_text": "failure",
    },
    "advmimo.settings": {"setting": "default description"},
    "advmimo.tasks": {
        "SimpleTask.draw": "self count generator",
        "SimpleTask.new_network": "self generator private",
        "SimpleTask.training_objective": "self targets",
        "SimpleTask.to_input_units": "self amount unit norm",
        "SimpleTask.physical_eps": "self eps norm",
        "task_class settings_class": "name",
        "task_names": "",
    },
    "advmimo.tasks.power": {
        "PowerTask": "* cells users antennas precoder arch spoofed_users stay_in_cell data "
        "samples_in scaling statistics",
        "System": "* cells users antennas",
        "INPUT_UNIT_M MAX_POWER_MW load_test_drops Dataset": "",
        "load_networks": "arch precoder",
        "draw_positions": "system drops generator",
        "to_inputs": "positions_m system",
        "to_positions": "inputs system",
        "channel_gains optimal_powers": "positions_m precoder realisations * antennas seed",
        "Gains": "signal interference",
        "sinr spectral_efficiency": "powers_mw gains",
        "max_product_powers": "interference",
        "simulate": "drops out * system realisations seed keep_gains device workers cluster",
        "load_dataset": "path",
    },
    "advmimo.tasks.beam": {
        "BeamTask Radio": "* antennas_y antennas_z rotation_deg tilt_deg bandwidth_hz subcarriers "
        "used_subcarriers paths speed_mph",
        "BeamTask": "* scenario data samples_in preset base_stations rows input_scale target split "
        "recipe perturbation",
        "SHIPPED PRESETS TraceRecipe load_recipe": "",
        "load_scenario": "path * base_stations rows preset paths",
        "Scenario.channels": "self * users",
        "Scenario.paths": "self radio",
        "pilots": "paths radio scale generator",
        "targets": "paths radio kind",
        "codebook": "radio",
        "coordinated_rate": "paths radio beams",
        "trace": "recipe out * overwrite progress",
    },
    "advmimo.io": {
        "load_model": "path model_class",
        "save_checkpoint": "path model info",
        "load_checkpoint": "path",
        "Checkpoint": "model info",
    },
    "advmimo.backends": {
        "available instruction_sets BackendStatus": "",
        "use_instruction_set": "name",
    },
}


@pytest.mark.parametrize("package", RELEASED)
def test_released_names_take_their_arguments(package):
    for names, parameters in RELEASED[package].items():
        placed, _, named = (part.split() for part in parameters.partition("*"))
        for name in names.split():
            found = pkgutil.resolve_name(f"{package}:{name}")
            if parameters:
                signature = inspect.signature(found)
                assert list(signature.parameters)[: len(placed)] == placed, name
                signature.bind(*placed, **dict.fromkeys(named))
