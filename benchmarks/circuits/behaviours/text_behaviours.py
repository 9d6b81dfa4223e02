"""Three behaviours of a small base model. The prompts are model-written, and each was checked to draw its own."""

from benchmarks.circuits.behaviours.behaviour_sets import Behaviour, Splits, Subject, lines

_CURLY_QUOTE_START = 564
"""The first of the two tokens of a space and an opening curly quote, which has no text of its own."""
_SPEAKERS = ["The coach", "A witness", "The officer", "The mayor", "A student", "The judge", "A spokesman"]
_SPEECH_FRAMES = """
    {} wrote in a statement,
    {} paused, and then added,
    {} said in an interview,
    {} told the BBC:
    {} said:
    {} told the court:
    {} added:
"""
_WOMEN = ["The woman", "My mother", "The girl", "The queen", "My aunt", "Her sister", "The actress"]
_PRONOUN_FRAMES = """
    {} stayed at home because
    {} said that
    {} was shocked when
    {} could not come because
    {} was only ten when
    {} was glad that
    {} later explained that
"""
_PLACES = ["The town", "The school", "The company", "The museum", "The park", "The city", "The island"]
_NUMBER_FRAMES = """
    {} opened on June
    {} has a population of about
    {} is open from
    {} employs more than
    {} was closed on March
    {} is home to nearly
    {} attracts around
"""
_ORDINARY = """
    The best way to cook rice is
    Scientists have long known that
    The new phone is meant to
    After the storm, the roads were
    One problem with this plan is
    The team will need to
    In the garden there was a
    Most people who travel by train
    The film tells the story of
    To install the program, you
    Prices rose sharply because
    The river flows through
    A good teacher knows how to
    The government is expected to
    When the music stopped, the
    This recipe calls for
    Dogs are often used to
    The main goal of the project is
    It was a cold morning, and
    Many small businesses are
    The book is full of
    If you want to sleep better,
    The city council is likely to
    Water is essential for
    The game begins with
    Doctors recommend that patients
    On the other side of the hill
    The survey was meant to
    Learning a language takes
    The kitchen smelled of
    Our customers can now
    The forest is home to
    Nobody expected the market to
    The software allows users to
    During the winter, birds
    The painting shows a
    We decided to walk to
    The engine is designed to
    Children learn best when
    The island is known for
    There are several reasons why
    The workers were asked to
    A healthy diet includes
    The website has been
    At the end of the road stood
    The study looked at how
    Farmers in the region grow
    The album was inspired by
"""


def _filled(frames: str, subjects: list[str]) -> Splits:
    """Return 48 prompts. There are seven frames, so that each split has every frame."""
    return Splits.deal([frame.format(subject) for subject in subjects for frame in lines(frames)][:48])


DISTILGPT2 = Subject(
    "distilgpt2",
    {
        "quotation": Behaviour(_filled(_SPEECH_FRAMES, _SPEAKERS), {' "', _CURLY_QUOTE_START}, '["“]'),
        "she": Behaviour(_filled(_PRONOUN_FRAMES, _WOMEN), " she", r"(?i)\b(she|her)\b"),
        "number": Behaviour(_filled(_NUMBER_FRAMES, _PLACES), {f" {number}" for number in range(1, 101)}, r"\d"),
    },
    ordinary=Splits.deal(lines(_ORDINARY)),
    reply_length=6,  # Later on, even the unedited model often repeats a line break.
)
