//! The fenced blocks of a Markdown page.

/// A block such as ` ```js file=server.mjs `, whose attribute a rendered page does not show.
#[derive(Debug)]
pub struct Block {
    pub language: String,
    /// A name and a value, both empty if the block has none.
    pub attribute: (String, String),
    pub text: String,
}

pub fn blocks(page: &str) -> Vec<Block> {
    let (mut lines, mut blocks) = (page.lines(), Vec::new());
    while let Some(info) = lines.find_map(|line| line.trim_start().strip_prefix("```")) {
        let (language, attribute) = info.split_once(' ').unwrap_or((info, ""));
        let (name, value) = attribute.split_once('=').unwrap_or((attribute, ""));
        let body = lines.by_ref().take_while(|line| line.trim() != "```");
        blocks.push(Block {
            language: language.to_owned(),
            attribute: (name.to_owned(), value.trim_matches('"').to_owned()),
            text: body.flat_map(|line| [line, "\n"]).collect(),
        });
    }
    blocks
}
