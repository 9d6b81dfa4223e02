"""The prompts that graphs are judged on. They were fixed before any graph of them was seen, so don't tune on them."""

from dataclasses import dataclass
from itertools import islice

from benchmarks.circuits.graphs.by_hand import encode, top_token

PROMPTS_OF_A_KIND = 10

MIXED_TEXTS = [
    "The Colosseum is in the city of",
    "The official language of Mexico is",
    "The iPhone is a product of",
    "Water is made of hydrogen and",
    "Hamlet was written by William",
    "green cat tall ship green cat tall",
    "Dr. Okonkwo smiled. We thanked Dr. Okonk",
    "Room 7342 is locked. Open room 73",
    "After Tom and Kate left, Tom waved to",
    "The dogs near the old house",
    "The king hurt his leg and blamed",
    "You may have either tea",
    "This box is much heavier",
    "Thursday, Friday, Saturday,",
    "10, 20, 30, 40,",
    "big and small, fast and",
    "The opposite of love is",
    "Actions speak louder than",
    "It was the tip of the",
    "import matplotlib.pyplot as",
    "The Federal Bureau of",
    "She poured the coffee into a",
    "The war lasted from 1914 to",
    "He was born in Tokyo and speaks fluent",
]
"""Short texts of many kinds. Brute force grows with the square of the length, so none is a chat."""


@dataclass(frozen=True)
class Case:
    """A prompt with a right answer. A fact also has the words that it is about."""

    prompt: str
    answer: str
    subject: str = ""


INDUCTION = [
    Case("The words are lamp river stone, lamp river", " stone"),
    Case("Then pink horse cold table pink horse cold", " table"),
    Case("Say milk tower green paper milk tower green", " paper"),
    Case("I met Anna Kovacs today. Anna", " Kov"),
    Case("We saw Peter Lindqvist there. Peter", " Lind"),
    Case("List: apple chair moon, apple chair", " moon"),
    Case("The firm Zorbex grew. I like Zor", "bex"),
    Case("Now sand clock wolf bread sand clock wolf", " bread"),
    Case("He typed glass north tiger and then glass north", " tiger"),
    Case("Code: K T R W K T R", " W"),
    Case("And salt window king grass salt window king", " grass"),
    Case("Our dog Captain Pickle barked. Good Captain", " Pick"),
    Case("So rain button fish metal rain button fish", " metal"),
    Case("Write door cloud sugar, door cloud", " sugar"),
    Case("Next boat yellow piano snow boat yellow piano", " snow"),
    Case("First iron garden mouse hat iron garden mouse", " hat"),
    Case("Again coin forest egg train coin forest egg", " train"),
    Case("Repeat: book ocean fire. book ocean", " fire"),
]
INDIRECT_OBJECTS = [
    Case("When Alice and Bob went to the park, Bob gave a ball to", " Alice"),
    Case("When David and Sarah got to the office, David gave a pen to", " Sarah"),
    Case("After Emma and James left the school, James handed a book to", " Emma"),
    Case("After Paul and Laura went to the beach, Paul gave a shell to", " Laura"),
    Case("Then, Lisa and Mark had an argument. Mark said to", " Lisa"),
    Case("While Kevin and Amy were working, Kevin passed a note to", " Amy"),
    Case("When Rachel and Steve arrived, Steve gave the keys to", " Rachel"),
    Case("Then, Chris and Anna went to the garden. Chris gave a rose to", " Anna"),
    Case("When Susan and Daniel were at the station, Susan gave a ticket to", " Daniel"),
    Case("After Henry and Grace had lunch, Grace sent a letter to", " Henry"),
    Case("When Eric and Julia met at the cafe, Eric gave a gift to", " Julia"),
    Case("While Helen and Jack were at home, Jack threw a towel to", " Helen"),
    Case("When Adam and Karen went to the market, Karen gave a bag to", " Adam"),
]
FACTS = [
    Case("The capital of Japan is the city of", " Tokyo", "Japan"),
    Case("Tiger Woods is a professional", " golf", "Tiger Woods"),
    Case("The Xbox is a console made by", " Microsoft", "Xbox"),
    Case("People in Italy speak the language called", " Italian", "Italy"),
    Case("The Kremlin is located in the city of", " Moscow", "Kremlin"),
    Case("Serena Williams is a star of women's", " tennis", "Serena Williams"),
    Case("The city of Mumbai is located in", " India", "Mumbai"),
    Case("The PlayStation is a console made by", " Sony", "PlayStation"),
    Case("Steve Jobs was the founder of", " Apple", "Steve Jobs"),
    Case("The city of Toronto is in the province of", " Ontario", "Toronto"),
    Case("Mark Zuckerberg is the founder of", " Facebook", "Mark Zuckerberg"),
    Case("The official language of Germany is", " German", "Germany"),
    Case("Vladimir Putin is the president of", " Russia", "Vladimir Putin"),
    Case("The city of Beijing is the capital of", " China", "Beijing"),
    Case("The city of Cairo is the capital of", " Egypt", "Cairo"),
    Case("The city of Athens is the capital of", " Greece", "Athens"),
    Case("The official language of France is", " French", "France"),
    Case("The city of Dublin is the capital of", " Ireland", "Dublin"),
    Case("The city of Houston is in the state of", " Texas", "Houston"),
    Case("The city of Miami is in the state of", " Florida", "Miami"),
]


def answered_rightly(model, tokenizer, cases):
    """Return the first ten cases whose answer is the model's top token, or begins with it."""

    def is_right(case):
        return top_token(model, encode(tokenizer, case.prompt)) == encode(tokenizer, case.answer)[0]

    return list(islice(filter(is_right, cases), PROMPTS_OF_A_KIND))
