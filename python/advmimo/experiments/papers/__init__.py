"""The two papers as studies, and their claims put to the test."""

from advmimo.experiments.papers.studies import PAPERS, paper_study, reproduce
from advmimo.experiments.papers.verdicts import claims_of, rules_of

__all__ = ["PAPERS", "claims_of", "paper_study", "reproduce", "rules_of"]
